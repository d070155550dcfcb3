from control_cases import check_a_swapping_loop, check_uneven_branches
from engines import check


def test_branches_of_different_sizes_read_outer_values():
    check_uneven_branches(check)


def test_a_loop_swaps_its_state_and_collects_results():
    check_a_swapping_loop(check, counts=(3, 0, 1, 5000, 2))
