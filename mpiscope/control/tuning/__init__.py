"""The tuner, which finds the cvars under which a program or a function runs fastest."""
