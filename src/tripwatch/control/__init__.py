"""Seeing and steering the breakers of every process of a service, from outside."""
