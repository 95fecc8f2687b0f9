"""Getting a prompt's images, video and audio into the store."""
