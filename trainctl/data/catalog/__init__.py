"""Named data sets: what the manifest says of them, where they are kept, and how they are downloaded."""
