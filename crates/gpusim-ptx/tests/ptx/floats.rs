//! The expected values come from the CPU and from the `half` crate.

use half::{bf16, f16};

use crate::machine::check;

#[rustfmt::skip]
const NUMBERS: &[f64] = &[
    0.0, -0.0, 1.0, -1.5, 2.5, 0.1, 1.000_976_562_5, 3e-8, -6e-5, 1e-39, 447.0, 465.0, 65504.0, 65520.0, -3e9,
    1e19, 3e38, f64::INFINITY, f64::NEG_INFINITY, f64::NAN,
];

fn single(raw: u64) -> f32 {
    f32::from_bits(raw as u32)
}

fn single_bits(value: f32) -> u64 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() }
}

fn singles() -> Vec<u64> {
    NUMBERS.iter().map(|&number| single_bits(number as f32)).collect()
}

/// IEEE 754's `minimumNumber`.
fn minimum(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) }
}

/// An addend too small to show in single precision must still break a tie in half precision.
fn fused(a: f32, b: f32, c: f32) -> f32 {
    match a.mul_add(b, c) {
        sum if sum != a * b || c == 0.0 || !sum.is_normal() => sum,
        sum if c > 0.0 => sum.next_up(),
        sum => sum.next_down(),
    }
}

type Binary = fn(f32, f32) -> f32;

const BINARY: [(&str, Binary); 7] = [
    ("add", |a, b| a + b),
    ("sub", |a, b| a - b),
    ("mul", |a, b| a * b),
    ("min", minimum),
    ("max", |a, b| -minimum(-a, -b)),
    ("min.NaN", |a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { minimum(a, b) }),
    ("max.NaN", |a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { -minimum(-a, -b) }),
];

#[test]
fn single_precision() {
    let values = &singles();
    let flush = |value: f32| if value.is_subnormal() { 0_f32.copysign(value) } else { value };
    for (name, f) in BINARY.into_iter().chain([("div.rn", (|a, b| a / b) as Binary)]) {
        check(&format!("{name}.f32 d32, a32, b32"), values, |a, b, _| {
            single_bits(f(single(a), single(b)))
        });
        check(&format!("{name}.ftz.f32 d32, a32, b32"), values, |a, b, _| {
            single_bits(flush(f(flush(single(a)), flush(single(b)))))
        });
    }
    check("fma.rn.f32 d32, a32, b32, c32", values, |a, b, c| {
        single_bits(single(a).mul_add(single(b), single(c)))
    });
    check("rcp.rn.f32 d32, a32", values, |a, _, _| single_bits(1.0 / single(a)));
    check("neg.f32 d32, a32", values, |a, _, _| a ^ 1 << 31);
    check("add.rp.f32 d32, a32, 0f00000001", &[0x3f80_0000, 0xbf80_0000], |a, _, _| {
        if a >> 31 == 0 { a + 1 } else { a - 1 }
    });
    check("setp.lt.f32 dp, a32, b32", values, |a, b, _| (single(a) < single(b)).into());
    check("setp.neu.f32 dp, a32, b32", values, |a, b, _| (single(a) != single(b)).into());
    check("setp.nan.f32 dp, a32, b32", values, |a, b, _| {
        (single(a).is_nan() || single(b).is_nan()).into()
    });
}

#[test]
fn double_precision() {
    let values = &NUMBERS[..17].iter().map(|number| number.to_bits()).collect::<Vec<_>>();
    let double = f64::from_bits;
    check("sub.f64 d64, a64, b64", values, |a, b, _| (double(a) - double(b)).to_bits());
    check("mul.rn.f64 d64, a64, 0d4008000000000000", values, |a, _, _| (double(a) * 3.0).to_bits());
    check("div.rn.f64 d64, a64, b64", &values[2..], |a, b, _| (double(a) / double(b)).to_bits());
    check("max.f64 d64, a64, b64", &values[1..], |a, b, _| double(a).max(double(b)).to_bits());
    check("fma.rn.f64 d64, a64, b64, c64", values, |a, b, c| {
        double(a).mul_add(double(b), double(c)).to_bits()
    });
    check("cvt.rn.f32.f64 d32, a64", values, |a, _, _| single_bits(double(a) as f32));
    check("cvt.rzi.s64.f64 d64, a64", values, |a, _, _| double(a) as i64 as u64);
}

macro_rules! half_precision {
    ($name:ident, $half:ident) => {
        #[test]
        fn $name() {
            let ty = stringify!($half);
            let widen = |raw: u64| $half::from_bits(raw as u16).to_f32();
            let narrow = |value: f32| {
                if value.is_nan() { 0x7fff } else { u64::from($half::from_f32(value).to_bits()) }
            };
            let halves: Vec<_> = NUMBERS.iter().map(|&number| narrow(number as f32)).collect();
            let pairs = &halves
                .iter()
                .zip(halves.iter().rev())
                .map(|(low, high)| low | high << 16)
                .collect::<Vec<_>>();
            let both = |f: &dyn Fn(u32) -> u64| f(0) | f(16) << 16;
            for (name, f) in BINARY {
                check(&format!("{name}.{ty} d16, a16, b16"), pairs, |a, b, _| {
                    narrow(f(widen(a), widen(b)))
                });
                check(&format!("{name}.{ty}x2 d32, a32, b32"), pairs, |a, b, _| {
                    both(&|at| narrow(f(widen(a >> at), widen(b >> at))))
                });
            }
            check(&format!("fma.rn.{ty}x2 d32, a32, b32, c32"), pairs, |a, b, c| {
                both(&|at| narrow(fused(widen(a >> at), widen(b >> at), widen(c >> at))))
            });
            check(&format!("set.le.u32.{ty}x2 d32, a32, b32"), pairs, |a, b, _| {
                both(&|at| if widen(a >> at) <= widen(b >> at) { 0xffff } else { 0 })
            });
            check(&format!("setp.gt.{ty}x2 p|dp, a32, b32"), pairs, |a, b, _| {
                (widen(a >> 16) > widen(b >> 16)).into()
            });
            check(&format!("cvt.f32.{ty} d32, a16"), &halves, |a, _, _| single_bits(widen(a)));
            check(&format!("cvt.rn.{ty}.f32 d16, a32"), &singles(), |a, _, _| narrow(single(a)));
            check(&format!("cvt.rn.{ty}x2.f32 d32, a32, b32"), &singles(), |a, b, _| {
                narrow(single(a)) << 16 | narrow(single(b))
            });
            check(
                &format!("cvt.rn.{ty}.s32 d16, a32"),
                &[0, 257, 2049, 2051, 70000, u64::MAX],
                |a, _, _| narrow(a as i32 as f32),
            );
        }
    };
}

half_precision!(halves, f16);
half_precision!(brain_halves, bf16);

#[test]
fn conversions_with_integers() {
    let values = &singles();
    for (mode, round) in [
        ("rzi", f32::trunc as fn(f32) -> f32),
        ("rni", f32::round_ties_even),
        ("rmi", f32::floor),
        ("rpi", f32::ceil),
    ] {
        check(&format!("cvt.{mode}.s32.f32 d32, a32"), values, |a, _, _| {
            (round(single(a)) as i32 as u32).into()
        });
        check(&format!("cvt.{mode}.u16.f32 d16, a32"), values, |a, _, _| {
            (round(single(a)) as u16).into()
        });
        check(&format!("cvt.{mode}.f32.f32 d32, a32"), values, |a, _, _| {
            single_bits(round(single(a)))
        });
    }
    let integers =
        &[0, 1, (1 << 24) + 1, (1 << 24) + 3, (1 << 60) + (1 << 36) + 1, 1 << 63, u64::MAX];
    check("cvt.rn.f32.u64 d32, a64", integers, |a, _, _| single_bits(a as f32));
    check("cvt.rn.f64.s64 d64, a64", integers, |a, _, _| (a as i64 as f64).to_bits());
    check("cvt.rz.f32.u64 d32, a64", integers, |a, _, _| {
        single_bits(if a as f32 as u128 > a.into() { (a as f32).next_down() } else { a as f32 })
    });
}

#[test]
fn eight_bit_floats() {
    for (name, fraction_bits, bias, largest) in [("e4m3", 3, 7, 0x7e), ("e5m2", 2, 15, 0x7b)] {
        let magnitude = |code: u64| {
            let (exponent, fraction) = (
                (code >> fraction_bits) as i32,
                (code % (1 << fraction_bits)) as f64 / f64::from(1 << fraction_bits),
            );
            if exponent == 0 {
                fraction * 2_f64.powi(1 - bias)
            } else {
                (1.0 + fraction) * 2_f64.powi(exponent - bias)
            }
        };
        let nearest = |value: f32| {
            let distance = |code: u64| (magnitude(code) - f64::from(value.abs()).min(1e6)).abs();
            let code = (0..=largest)
                .min_by(|&a, &b| distance(a).total_cmp(&distance(b)).then((a % 2).cmp(&(b % 2))));
            if value.is_nan() {
                0x7f
            } else {
                code.unwrap() | u64::from(value.is_sign_negative()) << 7
            }
        };
        let ties = (0..largest)
            .map(|code| single_bits((magnitude(code) + magnitude(code + 1)) as f32 / 2.0));
        let values: Vec<_> = ties.chain(singles()).collect();
        check(
            &format!("cvt.rn.satfinite.{name}x2.f32 d16, 0f3f800000, a32"),
            &values,
            |a, _, _| nearest(1.0) << 8 | nearest(single(a)),
        );
        let halves: Vec<_> =
            values.iter().map(|&raw| f16::from_f32(single(raw)).to_bits().into()).collect();
        check(
            &format!("or.b32 a32, a32, 0xbc000000; cvt.rn.satfinite.{name}x2.f16x2 d16, a32"),
            &halves,
            |a, _, _| nearest(-1.0) << 8 | nearest(f16::from_bits(a as u16).to_f32()),
        );
        let codes: Vec<_> = (0..=largest).collect();
        check(
            &format!("or.b16 a16, a16, 0x8000; cvt.rn.f16x2.{name}x2 d32, a16"),
            &codes,
            |a, _, _| 0x8000_0000 | u64::from(f16::from_f64(magnitude(a)).to_bits()),
        );
    }
}
