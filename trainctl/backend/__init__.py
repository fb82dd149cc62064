"""Running graphs. `devices` compiles them for a device, and `interface` says what can be done with the result."""
