"""The Flower ClientApp: models, data, local training and cycle marks."""
