"""Faults and overload, inflicted on a cluster of real processes while every answer is checked."""
