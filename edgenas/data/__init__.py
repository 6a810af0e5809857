"""Image sources, dataset splits, the decoded-image cache, batch loading and augmentation."""
