"""From a module to a kernel program, with the checks that the two agree."""
