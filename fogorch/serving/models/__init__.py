"""What can be served. The cache and split inference are models that are made of other models."""
