"""The processes that share a round's visits, on one machine or many. Not public."""
