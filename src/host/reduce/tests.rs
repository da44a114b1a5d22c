//! Holds every level against arithmetic in `i128` and `f64`, rounded by searching all values.

use oxccl_plan::lower::Weight;

use super::*;
use DataType::*;

const OPERATORS: [Operator; 4] = [Operator::Sum, Operator::Prod, Operator::Max, Operator::Min];

fn supported_levels() -> impl Iterator<Item = &'static Level> {
    LEVELS.iter().filter(|level| (level.is_supported)())
}

fn mask(data_type: DataType) -> u64 {
    u64::MAX >> (64 - 8 * data_type.bytes())
}

fn sign_bit(data_type: DataType) -> u64 {
    mask(data_type) / 2 + 1
}

fn integer(data_type: DataType, bits: u64) -> i128 {
    let negative = matches!(data_type, I8 | I32 | I64) && bits >= sign_bit(data_type);
    i128::from(bits) - if negative { i128::from(mask(data_type)) + 1 } else { 0 }
}

fn float(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        F16 => half::f16::from_bits(bits as u16).to_f64(),
        Bf16 => half::bf16::from_bits(bits as u16).to_f64(),
        F32 => f32::from_bits(bits as u32).into(),
        F64 => f64::from_bits(bits),
        F8E5M2 => float(F16, bits << 8),
        F8E4M3 if bits & 0x7f == 0x7f => f64::NAN,
        // The same fields in half precision have a bias that is larger by 8.
        F8E4M3 => float(F16, (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0,
        _ => unreachable!("{data_type:?} is not a float"),
    }
}

fn nearest(data_type: DataType, value: f64) -> u64 {
    let (largest, saturates) = match data_type {
        _ if value.is_nan() => return sign_bit(data_type) - 1,
        F64 => return value.to_bits(),
        F32 => return (value as f32).to_bits().into(),
        F16 => (0x7bff, false),
        Bf16 => (0x7f7f, false),
        F8E4M3 => (0x7e, true),
        _ => (0x7b, true),
    };
    let (mut below, mut above) = (0, largest + 1);
    while above - below > 1 {
        let middle = (below + above) / 2;
        *(if float(data_type, middle) <= value.abs() { &mut below } else { &mut above }) = middle;
    }
    let low = float(data_type, below);
    let gap = if below == largest {
        low - float(data_type, below - 1)
    } else {
        float(data_type, above) - low
    };
    let midpoint = low + gap / 2.0;
    let up = value.abs() > midpoint || (value.abs() == midpoint && below % 2 == 1);
    let magnitude = if up && !(saturates && below == largest) { above } else { below };
    magnitude | if value.is_sign_negative() { sign_bit(data_type) } else { 0 }
}

fn reference(data_type: DataType, operator: Operator, a: u64, b: u64) -> u64 {
    if data_type.is_integer() {
        let (a, b) = (integer(data_type, a), integer(data_type, b));
        let result = match operator {
            Operator::Sum => a + b,
            Operator::Prod => a.wrapping_mul(b),
            Operator::Max => a.max(b),
            Operator::Min => a.min(b),
            _ => unreachable!("bitwise operators have no loops of a type"),
        };
        return result as u64 & mask(data_type);
    }
    let (a, b) = (float(data_type, a), float(data_type, b));
    let numbers = [a, b].into_iter().filter(|value| !value.is_nan());
    let result = match operator {
        Operator::Sum => a + b,
        Operator::Prod => a * b,
        Operator::Max => numbers.max_by(f64::total_cmp).unwrap_or(f64::NAN),
        Operator::Min => numbers.min_by(f64::total_cmp).unwrap_or(f64::NAN),
        _ => unreachable!("floats have no bitwise operators"),
    };
    nearest(data_type, result)
}

fn scramble(index: u64) -> u64 {
    let spread = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ spread >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32)
}

/// 256 bit patterns: all of an 8-bit type, else the edges of the type's range and random ones.
fn samples(data_type: DataType) -> Vec<u64> {
    if data_type.bytes() == 1 {
        return (0..256).collect();
    }
    let sign = sign_bit(data_type);
    let mut edges = vec![0, 1, 2, 3, sign - 2, sign - 1];
    if !data_type.is_integer() {
        let infinity = nearest(data_type, f64::INFINITY);
        let smallest_normal = 1 << infinity.trailing_zeros();
        for centre in [smallest_normal, nearest(data_type, 0.5), nearest(data_type, 1.0), infinity]
        {
            edges.extend([centre - 1, centre, centre + 1]);
        }
        edges.extend((0..32).map(|index| nearest(data_type, scramble(index) as f64 / 1e18)));
    }
    let edges = edges.iter().flat_map(|&edge| [edge, edge | sign]);
    edges.chain((0..).map(|index| scramble(index) & mask(data_type))).take(256).collect()
}

fn pack(data_type: DataType, values: &[u64]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes().into_iter().take(data_type.bytes()))
        .collect()
}

#[track_caller]
fn assert_same(data_type: DataType, actual: &[u8], expected: &[u64], case: &str) {
    for (index, (actual, &expected)) in actual.chunks(data_type.bytes()).zip(expected).enumerate() {
        let actual = actual.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        assert!(
            actual == expected,
            "{case} of {data_type:?}: element {index} is {actual:#x}, not {expected:#x}"
        );
    }
}

fn check_combine(data_type: DataType, a: &[u64], b: &[u64]) {
    for operator in OPERATORS {
        let expected: Vec<_> =
            a.iter().zip(b).map(|(&a, &b)| reference(data_type, operator, a, b)).collect();
        let (a, b) = (pack(data_type, a), pack(data_type, b));
        for level in supported_levels() {
            let combine = level.kernels[data_type as usize].combine[operator as usize];
            let mut dst = vec![0xa5; a.len()];
            // SAFETY: three separate buffers of one length.
            unsafe { combine(dst.as_mut_ptr(), a.as_ptr(), b.as_ptr(), a.len()) };
            assert_same(data_type, &dst, &expected, &format!("{} {operator:?}", level.name));
        }
    }
}

fn check_rescale(
    data_type: DataType,
    pick: impl Fn(&Kernels) -> Rescale,
    operand: u64,
    expected: impl Fn(u64) -> u64,
) {
    // One short of a round number, so that blocks of every width run.
    let values = &samples(data_type)[1..];
    let expected: Vec<_> = values.iter().map(|&value| expected(value)).collect();
    for level in supported_levels() {
        let mut buffer = pack(data_type, values);
        let (start, bytes) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: in place, over the whole buffer.
        unsafe { pick(&level.kernels[data_type as usize])(start, start, operand, bytes) };
        assert_same(data_type, &buffer, &expected, &format!("{} by {operand:#x}", level.name));
    }
}

#[test]
fn the_best_supported_level_is_chosen() {
    for level in LEVELS.iter().take_while(|level| level.name != instruction_set()) {
        assert!(!(level.is_supported)());
        oxccl_testing::skip_for_processor(level.name);
    }
    assert!((BEST.is_supported)());
}

#[test]
fn all_pairs_of_samples_combine_as_the_reference_does() {
    for data_type in DataType::ALL {
        let samples = samples(data_type);
        let (a, b): (Vec<_>, Vec<_>) =
            samples.iter().flat_map(|&a| samples.iter().map(move |&b| (a, b))).unzip();
        check_combine(data_type, &a, &b);
    }
}

#[test]
fn every_half_precision_value_combines_as_the_reference_does() {
    let every: Vec<_> = (0..1 << 16).collect();
    // A partner of nearby magnitude, so that sums have bits to round.
    let partners: Vec<_> = every.iter().map(|&value| value ^ (scramble(value) & 0x8fff)).collect();
    for data_type in [F16, Bf16] {
        check_combine(data_type, &every, &partners);
    }
}

#[test]
fn any_length_and_aliasing_touches_only_the_destination() {
    for (level, data_type) in supported_levels().flat_map(|l| DataType::ALL.map(|t| (l, t))) {
        let combine = level.kernels[data_type as usize].combine[Operator::Sum as usize];
        let before: Vec<_> = (0..512).map(|index| scramble(index) & mask(data_type)).collect();
        let placements = [(343, 1, 171), (1, 1, 171), (171, 1, 171), (343, 1, 1), (1, 1, 1)];
        for (count, (dst, a, b)) in (0..=140).flat_map(|count| placements.map(|at| (count, at))) {
            let mut expected = before.clone();
            for index in 0..count {
                expected[dst + index] =
                    reference(data_type, Operator::Sum, before[a + index], before[b + index]);
            }
            let mut buffer = pack(data_type, &before);
            let start = buffer.as_mut_ptr();
            let at = |index: usize| start.wrapping_add(index * data_type.bytes());
            // SAFETY: the three ranges lie in the buffer, and are the same or apart.
            unsafe { combine(at(dst), at(a), at(b), count * data_type.bytes()) };
            assert_same(data_type, &buffer, &expected, &format!("{} {count} to {dst}", level.name));
        }
    }
}

#[test]
fn multiplying_is_a_product_with_the_operands_low_bytes() {
    for data_type in DataType::ALL {
        for factor in samples(data_type) {
            let operand = factor | !mask(data_type);
            let product = |value| reference(data_type, Operator::Prod, value, factor);
            check_rescale(data_type, |kernels| kernels.multiply, operand, product);
        }
    }
}

#[test]
fn wide_loops_round_once() {
    for (level, data_type) in
        supported_levels().flat_map(|l| [F16, Bf16, F8E4M3, F8E5M2].map(|t| (l, t)))
    {
        let (loops, samples) =
            (level.kernels[data_type as usize].wide.unwrap(), samples(data_type));
        // Not a round number, so that blocks of every width run.
        let terms = |rank: u64| {
            (0..4099).map(|at| samples[scramble(at * 3 + rank) as usize % 256]).collect::<Vec<_>>()
        };
        let terms = [0, 1, 2].map(terms);
        for (absorb, operator) in [(loops.add, Operator::Sum), (loops.multiply, Operator::Prod)] {
            let round = |value: f64| f64::from(value as f32);
            let apply = |a, b| round(if operator == Operator::Sum { a + b } else { a * b });
            let expected = (0..terms[0].len()).map(|at| {
                let total = terms.iter().map(|terms| float(data_type, terms[at])).reduce(apply);
                nearest(data_type, total.unwrap())
            });
            let packed = terms.each_ref().map(|terms| pack(data_type, terms));
            let (mut partials, mut result) =
                (vec![f32::NAN; terms[0].len()], vec![0; packed[0].len()]);
            // SAFETY: separate buffers of as many elements.
            unsafe {
                for (absorb, terms) in [loops.start, absorb, absorb].into_iter().zip(&packed) {
                    absorb(&mut partials, terms.as_ptr());
                }
                (loops.finish)(result.as_mut_ptr(), &partials);
            }
            let case = format!("{} {operator:?}", level.name);
            let expected: Vec<_> = expected.collect();
            assert_same(data_type, &result, &expected, &case);
            if operator == Operator::Sum {
                let (mut last, cut) = (packed[2].clone(), 301 * data_type.bytes());
                let (bytes, in_place) = (last.len(), last.as_mut_ptr());
                let sources = [packed[0].as_ptr(), packed[1].as_ptr(), in_place.cast_const()];
                for range in [0..cut, cut..bytes] {
                    // SAFETY: the destination is exactly that range of the last source.
                    unsafe { (loops.total)(in_place.add(range.start), &sources, range) };
                }
                assert_same(data_type, &last, &expected, &format!("{case}, at once"));
            }
        }
    }
}

/// Averages along a chain, as a ring does: each rank adds its input, and the result is rounded.
fn chained_mean(
    level: &Level,
    data_type: DataType,
    ranks: u32,
    input: impl Fn(u32) -> Vec<u8>,
) -> Vec<u8> {
    let (loops, mut carried) = (level.kernels[data_type as usize].means.unwrap(), input(0));
    let count = carried.len() / data_type.bytes();
    let mut arrays = [vec![0.0f64; count], vec![0.0; count]];
    let [partials, candidates] = arrays.each_mut().map(|array| array.as_mut_ptr().cast());
    let running = Running { partials, candidates, count };
    for held in 1..ranks {
        let addition = Addition::new(Weight::of_sum(held), true, Weight::of_sum(1));
        let fill = if held + 1 == ranks { fill(Weight::of_sum(ranks)) } else { 1.0 };
        // SAFETY: separate buffers of as many elements.
        unsafe {
            (loops.begin)(running, carried.as_ptr());
            (loops.include)(running, input(held).as_ptr(), addition);
            (loops.conclude)(running, carried.as_mut_ptr(), fill);
        }
    }
    carried
}

#[test]
fn a_long_chain_keeps_equal_values_and_loses_nothing_to_zeros() {
    let floats = DataType::ALL.into_iter().filter(|data_type| !data_type.is_integer());
    for (data_type, level) in floats.flat_map(|it| supported_levels().map(move |level| (it, level)))
    {
        let mut values = samples(data_type);
        values.retain(|&bits| !float(data_type, bits).is_nan());
        let equal = pack(data_type, &values[1..]);
        for ranks in [3, 7, 300] {
            let found = chained_mean(level, data_type, ranks, |_| equal.clone());
            assert_same(data_type, &found, &values[1..], &format!("{} over {ranks}", level.name));
        }
        // Each of these has its exact mean rounded once, however many hops it takes.
        values.retain(|&bits| (8.0..f64::INFINITY).contains(&float(data_type, bits).abs()));
        let (first, zeros) = (pack(data_type, &values), pack(data_type, &vec![0; values.len()]));
        let found = chained_mean(level, data_type, 100, |rank| {
            if rank == 0 { &first } else { &zeros }.clone()
        });
        let means = values.iter().map(|&bits| nearest(data_type, float(data_type, bits) / 100.0));
        assert_same(
            data_type,
            &found,
            &Vec::from_iter(means),
            &format!("{} with zeros", level.name),
        );
    }
}

#[test]
fn integers_divide_towards_zero_even_by_more_than_they_hold() {
    for data_type in DataType::ALL {
        assert_eq!(divide(data_type).is_some(), data_type.is_integer());
    }
    for data_type in DataType::ALL.into_iter().filter(|data_type| data_type.is_integer()) {
        for divisor in (1..=260).chain([65_537, (1 << 31) - 1, 1 << 31, u32::MAX.into()]) {
            let quotient =
                |value| (integer(data_type, value) / i128::from(divisor)) as u64 & mask(data_type);
            check_rescale(data_type, |kernels| kernels.divide.unwrap(), divisor, quotient);
        }
    }
}

#[test]
fn encoding_rounds_once() {
    let reciprocals = (1..5000).map(|ranks| 1.0 / f64::from(ranks));
    // Just either side of a tie, by less than an `f32` can tell.
    let near_ties = (2..12).flat_map(|place| {
        [1.0, 3.0]
            .map(|odd| 1.0 + odd * 0.5f64.powi(place))
            .map(|t| [t.next_down(), t, t.next_up()])
    });
    for value in reciprocals.chain(near_ties.flatten()).chain([0.0, -0.3, 1e-300, 1e300]) {
        for data_type in [F16, F32, F64, Bf16, F8E4M3, F8E5M2] {
            assert_eq!(
                encode(data_type, value),
                nearest(data_type, value),
                "{value} {data_type:?}"
            );
        }
    }
    assert_eq!(encode(I8, -2.6), 0xfd);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn extremes_of_subnormals_hold_when_the_program_flushes_them() {
    const DEFAULT_CONTROL: u32 = 0x1f80;
    const FLUSH_SUBNORMALS: u32 = 0x8040;
    let (a, b) = ([5u32; 40], [3u32; 40]);
    for (operator, expected) in [(Operator::Max, a), (Operator::Min, b)] {
        let (kernel, mut result) = (combine(DataType::F32, operator), [0u32; 40]);
        // SAFETY: the arrays are apart and equally long, and only the kernel runs in the odd mode.
        unsafe {
            std::arch::asm!("ldmxcsr [{}]", in(reg) &(DEFAULT_CONTROL | FLUSH_SUBNORMALS));
            kernel(
                result.as_mut_ptr().cast(),
                a.as_ptr().cast(),
                b.as_ptr().cast(),
                size_of_val(&a),
            );
            std::arch::asm!("ldmxcsr [{}]", in(reg) &DEFAULT_CONTROL);
        }
        assert_eq!(result, expected);
    }
}
