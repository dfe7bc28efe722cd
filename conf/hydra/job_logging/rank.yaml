# Whatever no handler of the recipe's own takes goes to the rank's log, from INFO up.
version: 1
root: null
