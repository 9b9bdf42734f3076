"""Replicas on Ray: its nodes, joining it, placing and scaling replicas, and naming the fleet."""
