use super::{Lexer, Parsed};
use crate::minifloat::Rounding;
use crate::types::{Space, Type};

#[derive(Clone, Debug)]
pub(crate) enum Arg<'t> {
    /// A register, variable, function or label, with a displacement.
    Name(&'t str, u64),
    /// `!p`
    Not(&'t str),
    /// `a|b`
    Both(&'t str, &'t str),
    Integer(u64),
    F32(u32),
    F64(u64),
    /// `{a, b}` or `(a, b)`
    List(Vec<Arg<'t>>),
    /// `[a+4]`
    Address(Box<Arg<'t>>),
}

impl<'t> Arg<'t> {
    pub fn parse(lexer: &mut Lexer<'t>) -> Parsed<Self> {
        if lexer.eat("[") {
            let inner = Self::scalar(lexer)?;
            lexer.expect("]")?;
            Ok(Self::Address(Box::new(inner)))
        } else if lexer.eat("{") {
            lexer.list("}", Self::scalar).map(Self::List)
        } else if lexer.eat("(") {
            lexer.list(")", Self::scalar).map(Self::List)
        } else {
            Self::scalar(lexer)
        }
    }

    pub fn scalar(lexer: &mut Lexer<'t>) -> Parsed<Self> {
        if lexer.at_name() {
            let name = lexer.next();
            return Ok(if lexer.eat("|") {
                Self::Both(name, lexer.name()?)
            } else {
                Self::Name(name, lexer.displacement()?)
            });
        }
        if lexer.eat("!") {
            return lexer.name().map(Self::Not);
        }
        let negative = lexer.eat("-");
        let token = lexer.peek();
        let literal = match token.as_bytes() {
            [b'0', b'f' | b'F', ..] => u32::from_str_radix(&token[2..], 16)
                .ok()
                .map(|raw| Self::F32(raw ^ u32::from(negative) << 31)),
            [b'0', b'd' | b'D', ..] => u64::from_str_radix(&token[2..], 16)
                .ok()
                .map(|raw| Self::F64(raw ^ u64::from(negative) << 63)),
            _ if token.contains('.') => token
                .parse()
                .ok()
                .map(|value: f64| Self::F64(value.to_bits() ^ u64::from(negative) << 63)),
            _ => {
                let value = lexer.integer()?;
                return Ok(Self::Integer(if negative { value.wrapping_neg() } else { value }));
            }
        };
        lexer.next();
        literal.ok_or_else(|| format!("`{token}` is not a number"))
    }

    /// The bits of a literal that is used as a `ty`.
    pub fn literal(&self, ty: Type) -> Option<u64> {
        Some(match (self, ty) {
            (&Self::F32(raw), Type::F64) => f64::from(f32::from_bits(raw)).to_bits(),
            (&Self::F32(raw), _) => raw.into(),
            (&Self::F64(raw), Type::F32) => (f64::from_bits(raw) as f32).to_bits().into(),
            (&Self::F64(raw) | &Self::Integer(raw), _) => raw,
            _ => return None,
        })
    }

    /// The elements of a vector, or else this one operand.
    pub fn elements(&self) -> &[Self] {
        match self {
            Self::List(elements) => elements,
            single => std::slice::from_ref(single),
        }
    }
}

/// An instruction being decoded. The decoder takes the modifiers it understands; any left is an error.
pub(crate) struct Instruction<'t> {
    pub opcode: &'t str,
    pub modifiers: Vec<&'t str>,
    pub args: Vec<Arg<'t>>,
}

impl<'t> Instruction<'t> {
    pub fn parse(mnemonic: &'t str, lexer: &mut Lexer<'t>) -> Parsed<Self> {
        let mut parts = mnemonic.split('.');
        let opcode = parts.next().unwrap_or_default();
        let mut modifiers: Vec<_> = parts.collect();
        while let Some(modifier) = lexer.peek().strip_prefix('.') {
            modifiers.push(modifier);
            lexer.next();
        }
        Ok(Self { opcode, modifiers, args: lexer.list(";", Arg::parse)? })
    }

    /// Removes the first modifier that `recognise` accepts.
    pub fn take_with<T>(&mut self, recognise: impl Fn(&'t str) -> Option<T>) -> Option<T> {
        let (at, value) = self
            .modifiers
            .iter()
            .enumerate()
            .find_map(|(at, name)| Some((at, recognise(name)?)))?;
        self.modifiers.remove(at);
        Some(value)
    }

    pub fn take_any(&mut self, names: &[&str]) -> Option<&'t str> {
        self.take_with(|name| names.contains(&name).then_some(name))
    }

    pub fn take(&mut self, name: &str) -> bool {
        self.take_any(&[name]).is_some()
    }

    pub fn require(&mut self, names: &[&str]) -> Parsed<&'t str> {
        self.take_any(names)
            .ok_or_else(|| format!("expected one of the modifiers .{}", names.join(" .")))
    }

    pub fn take_type(&mut self) -> Parsed<Type> {
        self.take_with(Type::from_name).ok_or_else(|| "the type is missing or not supported".into())
    }

    pub fn take_space(&mut self) -> Space {
        self.take_with(Space::from_name).unwrap_or(Space::Generic)
    }

    /// Takes `.rn`, `.rz`, `.rm` or `.rp`, followed by `suffix`.
    pub fn take_rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take_with(|name| match name.strip_suffix(suffix)? {
            "rn" => Some(Rounding::NearestEven),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub fn exactly<const N: usize>(&self) -> Parsed<&[Arg<'t>; N]> {
        self.args.as_slice().try_into().map_err(|_| format!("expected {N} operands"))
    }
}
