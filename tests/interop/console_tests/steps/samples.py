"""Values that several steps use."""

MARKUP = '<img src=x onerror="window.pwned=1"></script><script>window.pwned=1</script>'
# No double holds it.
BIG_LEASE = 0x7FFFFFFFFFFFFFF1
