# Log records from INFO up go to the rank's log, unless the recipe has its own handler for them.
version: 1
root: null
