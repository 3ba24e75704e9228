"""The devices. Each folder implements `interface`, and none imports another."""
