"""The encoders that turn images, video and audio into rows that a decoder reads."""
