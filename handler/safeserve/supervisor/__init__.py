"""Starts engines, climbs the ladder, and keeps each request until it is answered."""
