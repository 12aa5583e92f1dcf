"""Read from a download's folders and tables what class, split and groups each image has."""
