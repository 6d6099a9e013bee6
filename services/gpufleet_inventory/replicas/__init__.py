"""How inventories share one database, and the hosts in it."""
