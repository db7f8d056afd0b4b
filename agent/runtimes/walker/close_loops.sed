# Older kernels, 6.1 among them, refuse a loop that falls through to its start instead of jumping
# there, and clang makes such loops. So this edits clang's assembly: where code falls through to a
# label in a loop, it adds a jump. The kernel removes those jumps once it has checked the program.

# The hold space has the latest instruction.
/^\t[a-z*]/h
/^\.?LBB[0-9_]+:.*Loop/ {
    x
    /^\t(goto|exit)/! {
        g
        s/^([^:]*):.*/\tgoto \1/p
    }
    x
}
