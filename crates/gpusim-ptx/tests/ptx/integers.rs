//! The expected values follow the PTX manual's definitions, one bit or byte at a time where it does.

use crate::machine::check;

#[rustfmt::skip]
const VALUES: &[u64] = &[
    0, 1, 7, 16, 31, 32, 33, 64, 0x80, 0x1ff, 0x8000, 0x7fff_ffff, 0x8000_0000, 0xffff_ffff, 0xc1a9_7e35,
    1 << 63, u64::MAX, 0x0123_4567_89ab_cdef, 0xfedc_ba98_7654_3210,
];

fn low(value: i128, bits: u32) -> u64 {
    value.rem_euclid(1 << bits) as u64
}

fn value(raw: u64, sign: char, bits: u32) -> i128 {
    let unsigned = i128::from(low(raw.into(), bits));
    if sign == 's' && unsigned >= 1 << (bits - 1) { unsigned - (1 << bits) } else { unsigned }
}

fn bit(raw: u64, at: u64) -> u64 {
    raw >> at & 1
}

fn from_bits(bits: u32, bit: impl Fn(u64) -> u64) -> u64 {
    (0..bits.into()).map(|at| bit(at) << at).sum()
}

fn types(widths: &[u32]) -> impl Iterator<Item = (char, u32)> {
    widths.iter().flat_map(|&bits| [('u', bits), ('s', bits)])
}

#[test]
fn arithmetic_and_comparison() {
    for (s, n) in types(&[16, 32, 64]) {
        let binary = |name: &str, f: &dyn Fn(i128, i128) -> i128| {
            check(&format!("{name}.{s}{n} d{n}, a{n}, b{n}"), VALUES, |a, b, _| {
                low(f(value(a, s, n), value(b, s, n)), n)
            });
        };
        binary("add", &|a, b| a + b);
        binary("sub", &|a, b| a - b);
        binary("min", &i128::min);
        binary("max", &i128::max);
        binary("mul.lo", &i128::wrapping_mul);
        binary("mul.hi", &|a, b| a.wrapping_mul(b) >> n);
        binary("div", &|a, b| a.checked_div(b).unwrap_or(-1));
        binary("rem", &|a, b| a.checked_rem(b).unwrap_or(-1));
        check(&format!("mad.lo.{s}{n} d{n}, a{n}, b{n}, c{n}"), VALUES, |a, b, c| {
            low(a.wrapping_mul(b).wrapping_add(c).into(), n)
        });
        if n < 64 {
            let (w, product) = (2 * n, move |a, b| value(a, s, n) * value(b, s, n));
            check(&format!("mul.wide.{s}{n} d{w}, a{n}, b{n}"), VALUES, |a, b, _| {
                low(product(a, b), w)
            });
            check(&format!("mad.wide.{s}{n} d{w}, a{n}, b{n}, c{w}"), VALUES, |a, b, c| {
                low(product(a, b) + i128::from(c), w)
            });
        }
        if s == 's' {
            check(&format!("abs.s{n} d{n}, a{n}"), VALUES, |a, _, _| low(value(a, s, n).abs(), n));
            check(&format!("neg.s{n} d{n}, a{n}"), VALUES, |a, _, _| low(-value(a, s, n), n));
        }
        for (name, holds) in [
            ("eq", 0b010),
            ("ne", 0b101),
            ("lt", 0b001),
            ("le", 0b011),
            ("gt", 0b100),
            ("ge", 0b110),
        ] {
            let expected =
                |a, b, _| bit(holds, (value(a, s, n).cmp(&value(b, s, n)) as i64 + 1) as u64);
            check(&format!("setp.{name}.{s}{n} dp, a{n}, b{n}"), VALUES, expected);
        }
    }
    check("setp.ne.u32 q, c32, 0; setp.lt.and.u64 p|dp, a64, b64, !q", VALUES, |a, b, c| {
        (a >= b && c as u32 == 0).into()
    });
    check("set.lt.u32.u64 d32, a64, b64", VALUES, |a, b, _| if a < b { 0xffff_ffff } else { 0 });
    check("setp.eq.u16 p, c16, 0; selp.b64 d64, a64, b64, p", VALUES, |a, b, c| {
        if c as u16 == 0 { a } else { b }
    });
    check("add.sat.s32 d32, a32, b32", VALUES, |a, b, _| {
        ((a as i32).saturating_add(b as i32) as u32).into()
    });
}

#[test]
fn carries() {
    let halves = "{ .reg .b32 h, k; mov.b64 {x, h}, a64; mov.b64 {y, k}, b64;";
    check(
        &format!("{halves} add.cc.u32 x, x, y; addc.u32 h, h, k; mov.b64 d64, {{x, h}}; }}"),
        VALUES,
        |a, b, _| a.wrapping_add(b),
    );
    check(
        &format!("{halves} sub.cc.u32 x, x, y; subc.u32 h, h, k; mov.b64 d64, {{x, h}}; }}"),
        VALUES,
        |a, b, _| a.wrapping_sub(b),
    );
    check("mad.lo.cc.u64 wide, a64, b64, c64; madc.hi.u64 d64, a64, b64, 0", VALUES, |a, b, c| {
        ((u128::from(a) * u128::from(b) + u128::from(c)) >> 64) as u64
    });
}

#[test]
fn conversions_between_widths() {
    for ((to, n), (from, m)) in
        types(&[8, 16, 32, 64]).flat_map(|to| types(&[8, 16, 32, 64]).map(move |from| (to, from)))
    {
        // A register that is wider than the type gets the result extended.
        check(&format!("cvt.{to}{n}.{from}{m} d64, a64"), VALUES, |a, _, _| {
            value(value(a, from, m) as u64, to, n) as u64
        });
    }
    check("cvt.sat.s8.s32 d32, a32", VALUES, |a, _, _| ((a as i32).clamp(-128, 127) as u32).into());
    check("cvt.sat.u16.s64 d16, a64", VALUES, |a, _, _| (a as i64).clamp(0, 0xffff) as u64);
    for (s, n) in types(&[8, 16, 32]) {
        check(&format!("ld.{s}{n} d64, [ours+256]"), VALUES, |a, _, _| value(a, s, n) as u64);
    }
}

#[test]
fn shifts_and_logic() {
    for (s, n) in types(&[16, 32, 64]) {
        let amount = |b: u64| (b as u32).min(n);
        check(&format!("shr.{s}{n} d{n}, a{n}, b32"), VALUES, |a, b, _| {
            low(value(a, s, n) >> amount(b), n)
        });
        check(&format!("shl.b{n} d{n}, a{n}, b32"), VALUES, |a, b, _| {
            low(i128::from(a) << amount(b), n)
        });
        let mix =
            format!("and.b{n} d{n}, a{n}, b{n}; not.b{n} d{n}, d{n}; xor.b{n} d{n}, d{n}, c{n}");
        check(&mix, VALUES, |a, b, c| low((!(a & b) ^ c).into(), n));
    }
    for (mode, amount) in [("wrap", (|c| c % 32) as fn(u32) -> u32), ("clamp", |c| c.min(32))] {
        let funnel = |a, b, shift| low((value(b, 'u', 32) << 32 | value(a, 'u', 32)) >> shift, 32);
        check(&format!("shf.l.{mode}.b32 d32, a32, b32, c32"), VALUES, |a, b, c| {
            funnel(a, b, 32 - amount(c as u32))
        });
        check(&format!("shf.r.{mode}.b32 d32, a32, b32, c32"), VALUES, |a, b, c| {
            funnel(a, b, amount(c as u32))
        });
    }
    for table in [0x80, 0xe8, 0x96, 0x1a, 0x28, 0xca] {
        let expected =
            |a, b, c| from_bits(32, |at| bit(table, 4 * bit(a, at) + 2 * bit(b, at) + bit(c, at)));
        check(&format!("lop3.b32 d32, a32, b32, c32, {table}"), VALUES, expected);
    }
}

#[test]
fn bit_fields() {
    for (s, n) in types(&[32, 64]) {
        let top = u64::from(n) - 1;
        check(&format!("bfe.{s}{n} d{n}, a{n}, b32, c32"), VALUES, |a, start, len| {
            let (start, len) = (start & 0xff, len & 0xff);
            let fill = if s == 'u' || len == 0 { 0 } else { bit(a, (start + len - 1).min(top)) };
            from_bits(n, |at| if at < len && start + at <= top { bit(a, start + at) } else { fill })
        });
        check(&format!("bfind.{s}{n} d32, a{n}"), VALUES, |a, _, _| {
            (0..=top)
                .rev()
                .find(|&at| bit(a, at) != if s == 's' { bit(a, top) } else { 0 })
                .unwrap_or(0xffff_ffff)
        });
        check(&format!("bfi.b{n} d{n}, a{n}, 0x55555555, b32, c32"), VALUES, |a, start, len| {
            let field = start & 0xff..(start & 0xff) + (len & 0xff);
            from_bits(n, |at| {
                if field.contains(&at) { bit(a, at - field.start) } else { bit(0x5555_5555, at) }
            })
        });
        check(&format!("popc.b{n} d32, a{n}"), VALUES, |a, _, _| {
            (0..=top).map(|at| bit(a, at)).sum()
        });
        check(&format!("clz.b{n} d32, a{n}"), VALUES, |a, _, _| {
            (0..=top).rev().take_while(|&at| bit(a, at) == 0).count() as u64
        });
        check(&format!("brev.b{n} d{n}, a{n}"), VALUES, |a, _, _| {
            from_bits(n, |at| bit(a, top - at))
        });
    }
}

#[test]
fn bytes() {
    let pack = |byte: &dyn Fn(usize) -> u8| u32::from_le_bytes(std::array::from_fn(byte)).into();
    let byte = |raw: u64, at: usize| raw.to_le_bytes()[at];
    check("prmt.b32 d32, a32, b32, c32", VALUES, |a, b, c| {
        pack(&|at| {
            let choice = (c >> (4 * at)) as usize % 16;
            let chosen = byte([a, b][choice / 4 % 2], choice % 4);
            if choice < 8 { chosen } else { (chosen as i8 >> 7) as u8 }
        })
    });
    check("vadd4.u32.u32.u32 d32, a32, b32, 0", VALUES, |a, b, _| {
        pack(&|at| byte(a, at).wrapping_add(byte(b, at)))
    });
    check("vsub4.u32.u32.u32.sat d32, a32, b32, 0", VALUES, |a, b, _| {
        pack(&|at| byte(a, at).saturating_sub(byte(b, at)))
    });
    check("vmin4.s32.s32.s32 d32, a32, b32, 0", VALUES, |a, b, _| {
        pack(&|at| (byte(a, at) as i8).min(byte(b, at) as i8) as u8)
    });
    check("vset4.u32.u32.gt d32, a32, b32, 0", VALUES, |a, b, _| {
        pack(&|at| (byte(a, at) > byte(b, at)).into())
    });
    check("dp4a.s32.u32 d32, a32, b32, c32", VALUES, |a, b, c| {
        low(
            (0..4).map(|at| i128::from(byte(a, at) as i8) * i128::from(byte(b, at))).sum::<i128>()
                + i128::from(c),
            32,
        )
    });
    check(
        "{ .reg .b16 h<4>; mov.b64 {h0, h1, h2, h3}, a64; mov.b64 d64, {h1, h2, h3, h0}; }",
        VALUES,
        |a, _, _| a.rotate_right(16),
    );
    check(
        "{ .reg .b8 h<4>; mov.b32 {h0, h1, h2, h3}, a32; mov.b32 d32, {h3, h2, h1, h0}; }",
        VALUES,
        |a, _, _| (a as u32).swap_bytes().into(),
    );
}

#[test]
fn atomics() {
    let on_a = |operation: &str, n: u32, expected: fn(u64, u64, u64) -> u64| {
        let body = format!(
            "atom.{operation}; setp.ne.b{n} p, d{n}, a{n}; @p trap; ld.b{n} d{n}, [ours+256]"
        );
        check(&body, VALUES, |a, b, c| {
            low(expected(low(a.into(), n), low(b.into(), n), c).into(), n)
        });
    };
    on_a("add.u64 d64, [ours+256], b64", 64, |a, b, _| a.wrapping_add(b));
    on_a("min.s32 d32, [ours+256], b32", 32, |a, b, _| (a as i32).min(b as i32) as u64);
    on_a("max.u64 d64, [ours+256], b64", 64, |a, b, _| a.max(b));
    on_a("inc.u32 d32, [ours+256], b32", 32, |a, b, _| if a >= b { 0 } else { a + 1 });
    on_a("dec.u32 d32, [ours+256], b32", 32, |a, b, _| if a == 0 || a > b { b } else { a - 1 });
    on_a("acq_rel.sys.global.xor.b32 d32, [ours+256], b32", 32, |a, b, _| a ^ b);
    on_a("cas.b16 d16, [ours+256], b16, c16", 16, |a, b, c| if a == b { c } else { a });
}
