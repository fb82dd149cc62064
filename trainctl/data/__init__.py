"""From a user's files to arrays. Data goes one way:

    formats/ reads a file into `Raw` examples → preprocess/ fits on the training split, and encodes → `order`

`loading` does this for a run, and `new_data` for files that a trained model is given. Nothing is imported here, so
that reading a config stays quick.
"""
