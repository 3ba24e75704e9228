"""Sets of images: their file formats, decoding, preprocessing and augmentation."""
