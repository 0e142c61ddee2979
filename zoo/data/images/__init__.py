"""Images: decoding, statistics, augmentation and whitening."""
