"""What the tests share: framework installs, servers and a raw protocol client."""
