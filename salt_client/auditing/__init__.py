"""The privacy audit: attacks the user's adapter and images on the device, to measure what a server could learn."""
