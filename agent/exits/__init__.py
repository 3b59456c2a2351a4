"""Sends selected traffic through upstream exits: the relay, as a child process of the agent."""
