"""The kernel of batch normalization, with measured or fixed statistics, and of scale and shift."""
