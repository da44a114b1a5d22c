//! The table of corner cases in `docs/reference/c.md`, bit for bit.

use Op::{Avg, Max, Min, Prod, Sum};

use super::*;

/// An operator, an element on each of three ranks, and the result in whichever order they meet.
type Corner = (Op, [u64; 3], u64);

/// The bits of the largest finite value.
pub fn largest(data_type: Type) -> u64 {
    data_type.encode(f64::INFINITY) - u64::from(data_type.bytes() > 1)
}

fn of_floats(data_type: Type) -> Vec<Corner> {
    let (nan, most, is_fp8) = (the_nan(data_type), largest(data_type), data_type.bytes() == 1);
    let (minus, [half, one]) = (nan + 1, [0.5, 1.0].map(|value| data_type.encode(value)));
    // A signalling NaN with a sign. E4M3 has neither that nor infinity.
    let odd = minus | if data_type == Type::F8E4M3 { nan } else { most + 2 };
    let (infinity, overflow) = (most + 1, if is_fp8 { most } else { most + 1 });
    let mut corners = vec![
        (Sum, [odd, one, one], nan),
        (Prod, [odd, 0, one], nan),
        (Avg, [odd, one, one], nan),
        (Max, [odd, minus | one, nan], minus | one),
        (Min, [odd, one, nan], one),
        (Max, [odd; 3], nan),
        (Min, [odd; 3], nan),
        (Sum, [minus; 3], minus),
        (Avg, [minus; 3], minus),
        (Avg, [minus, 0, minus], 0),
        (Avg, [most, minus | most, 0], 0),
        (Sum, [minus, 0, minus], 0),
        (Sum, [one, minus | one, minus], 0),
        (Prod, [minus | one, 0, one], minus),
        (Max, [minus, 0, minus], 0),
        (Min, [0, minus, 0], minus),
        // Subnormals, as multiples of the smallest.
        (Sum, [1, 1, 1], 3),
        (Prod, [1, half, one], 0),
        (Prod, [3, half, one], 2),
        (Max, [1, 2, minus | 3], 2),
        (Sum, [most, most, 0], overflow),
        (Prod, [most, minus | most, one], minus | overflow),
    ];
    if data_type != Type::F8E4M3 {
        corners.extend([
            (Sum, [infinity, one, one], overflow),
            (Avg, [minus | infinity, 0, most], minus | infinity),
            (Avg, [infinity, minus | infinity, one], nan),
            (Max, [infinity, one, odd], overflow),
            (Min, [minus | infinity, one, odd], minus | overflow),
        ]);
    }
    if !is_fp8 {
        corners.extend([
            (Sum, [infinity, minus | infinity, one], nan),
            (Prod, [infinity, 0, one], nan),
        ]);
    }
    corners
}

fn of_integers(data_type: Type) -> Vec<Corner> {
    let top = the_nan(data_type) + 1;
    let negated = |value: u64| value.wrapping_neg() & (top | (top - 1));
    let mut corners = vec![
        (Sum, [top - 1, 1, 0], top),
        (Sum, [top, top, 5], 5),
        (Prod, [top, negated(1), 1], top),
        (Prod, [top + 3, 2, 1], 6),
        (Avg, [5, 2, 1], 2),
        (Avg, [top, top, 9], 3),
    ];
    corners.extend(match data_type {
        Type::I8 | Type::I32 | Type::I64 => {
            [(Avg, [negated(8), 0, 0], negated(2)), (Max, [top, 1, 0], 1), (Min, [top, 1, 0], top)]
        }
        _ => [
            (Avg, [negated(1), 0, 0], negated(1) / 3),
            (Max, [top, 1, 0], top),
            (Min, [top, 1, 0], 0),
        ],
    });
    corners
}

pub fn check(rank: &Rank) {
    for data_type in Type::ALL {
        let corners =
            if data_type.is_float() { of_floats(data_type) } else { of_integers(data_type) };
        for op in [Sum, Prod, Max, Min, Avg] {
            // Each operand on each rank, and both in whole vectors and after the last of them.
            let corners: Vec<_> = corners.iter().filter(|corner| corner.0 == op).collect();
            let places = || (0..283).map(|at| (corners[at / 3 % corners.len()], at));
            let input =
                data_type.pack(places().map(|(corner, at)| corner.1[(at + rank.index) % 3]));
            let found = unpack(data_type, &Reduction::new(data_type, op).run(rank, &input));
            for ((corner, at), found) in places().zip(found) {
                assert!(found == corner.2, "{data_type:?} {corner:x?} is {found:x} at {at}");
            }
        }
    }
}

on_both_executors! {
    fn each_has_one_answer(executor) {
        for setting in ["0", "1"] {
            Job::new(executor, 3).threads(true).env(REPRODUCIBLE, setting).run(|rank| {
                check(rank);
                // With nothing to combine, even a NaN keeps its bits.
                let Some(alone) = first_ranks(rank, 1) else { return };
                for (data_type, op) in FLOATS.into_iter().zip([Sum, Prod, Max, Min, Avg].repeat(2)) {
                    let bits = 2 * the_nan(data_type) + 1;
                    assert_eq!(Reduction::new(data_type, op).run_one(&alone, bits), bits);
                }
                alone.destroy();
            });
        }
    }
}
