"""Trains the shipped model. The only package that imports torch (extra `pretrain`)."""
