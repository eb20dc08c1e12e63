"""Quantised weights against bytes that have a scale for each row and block of K."""
