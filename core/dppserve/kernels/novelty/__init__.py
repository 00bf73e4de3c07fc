"""How much of an item is left once some others are accounted for, without decomposing the kernel."""
