"""`kvmesh simulate`: the product's routing, pool and cost code on a virtual clock."""
