"""From a user's files to arrays. Data goes one way:

    a source yields typed columns → an encoder for each column reads, fits and transforms it → examples

`infer` chooses the encoders, and the `pipeline` holds them. `loading` takes a run's data this way, and `new_data` what
a trained model is given. Nothing is imported here, so that reading a config stays quick.
"""
