//! Rounding, on every architecture: each has instructions of its own for the small types.

use super::*;
use crate::properties::seeded;

/// One operation, rounded to the type. Doubles have enough bits that rounding twice is harmless.
fn apply(data_type: Type, op: Op, a: f64, b: f64) -> f64 {
    let exact = match op {
        Op::Sum => a + b,
        Op::Prod => a * b,
        _ if a.is_nan() => b,
        _ if b.is_nan() => a,
        _ if a.total_cmp(&b).is_gt() == (op == Op::Max) => a,
        _ => b,
    };
    if exact.is_nan() { exact } else { data_type.decode(data_type.encode(exact)) }
}

/// Every pair of fp8 values. For wider types, random bits, of which half have exponents alike.
fn operands(data_type: Type) -> Vec<[u64; 2]> {
    let (bits, mut rng) = (8 * data_type.bytes(), seeded(22));
    if bits == 8 {
        return (0..1 << 16).map(|pair| [pair >> 8, pair & 0xff]).collect();
    }
    let mut pair = |at| {
        let [a, b] = [(); 2].map(|()| rng.u64(..) >> (64 - bits));
        [a, if at % 2 == 0 { b } else { a ^ b >> (bits / 3) ^ (b & 1) << (bits - 1) }]
    };
    (0..8192).map(&mut pair).collect()
}

fn check_rounding(rank: &Rank) {
    for data_type in Type::ALL.into_iter().filter(|data_type| data_type.is_float()) {
        let (pairs, kind) = (operands(data_type), data_type as i32);
        let input = data_type.pack(pairs.iter().map(|pair| pair[rank.index]));
        let [send, recv] = [(); 2].map(|()| Buffer::new(&rank.device, &input));
        let (scalar, mut scaled_sum) = (data_type.encode(0.7), 0);
        let bytes = scalar.to_le_bytes();
        ok!(ncclRedOpCreatePreMulSum(
            &mut scaled_sum,
            bytes.as_ptr(),
            kind,
            SCALAR_ON_HOST,
            rank.comm
        ));
        let scaled = |value| apply(data_type, Op::Prod, value, data_type.decode(scalar));

        for op in [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::HostPreMulSum] {
            let handle = if op == Op::HostPreMulSum { scaled_sum } else { op as i32 };
            let (comm, stream) = (rank.comm, rank.device.stream);
            ok!(ncclAllReduce(send.at(0), recv.at(0), pairs.len(), kind, handle, comm, stream));
            for (pair, result) in pairs.iter().zip(recv.read().chunks(data_type.bytes())) {
                let [a, b] = pair.map(|bits| data_type.decode(bits));
                let expected = match op {
                    Op::HostPreMulSum => apply(data_type, Op::Sum, scaled(a), scaled(b)),
                    _ => apply(data_type, op, a, b),
                };
                let bits = result.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
                let actual = data_type.decode(bits);
                let is_the_nan = bits == u64::MAX >> (65 - 8 * data_type.bytes());
                assert!(
                    if expected.is_nan() {
                        is_the_nan
                    } else {
                        actual.to_bits() == expected.to_bits()
                    },
                    "{data_type:?} {op:?} of {a:e} and {b:e} is {actual:e}, not {expected:e}"
                );
            }
        }
    }
}

on_both_executors! {
    fn every_float_operation_rounds_once(executor) {
        Job::new(executor, 2).run(check_rounding);
    }
}

#[test]
fn older_gpus_round_alike() {
    // The ranks' processes do not inherit the variable, but they only start if it is unset.
    if std::env::var_os("OXCCL_CUDA_ARCHS").is_some() {
        return skip("OXCCL_CUDA_ARCHS may leave them out");
    }
    if is_simulated() {
        for capability in ["7.5", "8.0"] {
            on_gpus(2).simulator(&["--compute-capability", capability]).run(check_rounding);
        }
    }
}
