use super::{Arg, Lexer, Parsed};
use crate::types::Type;

/// No variable, in any space, may be larger.
const SIZE_LIMIT: u64 = 1 << 32;

pub(crate) struct Variable<'t> {
    pub name: &'t str,
    pub element: Type,
    /// Zero for an array of unstated length.
    pub size: usize,
    pub align: usize,
    pub initializers: Vec<Initializer<'t>>,
}

pub(crate) enum Initializer<'t> {
    Bits(u64),
    Address(&'t str, u64),
}

impl<'t> Variable<'t> {
    /// Parses what follows the state space, up to the `;` or `,`.
    pub fn parse(lexer: &mut Lexer<'t>) -> Parsed<Self> {
        let (mut align, mut element, mut count, mut pointer) = (None, None, 1_u64, false);
        while let Some(directive) = lexer.peek().strip_prefix('.') {
            lexer.next();
            match directive {
                // After `.ptr`, a space and an alignment describe what the parameter points to.
                "ptr" => pointer = true,
                "global" | "shared" | "const" | "local" if pointer => {}
                "align" if pointer => drop(lexer.integer()?),
                "align" => align = Some(lexer.integer()?),
                "v2" => count = 2,
                "v4" => count = 4,
                _ => {
                    element = Some(Type::from_name(directive).ok_or_else(|| {
                        format!("`.{directive}` is not supported in a declaration")
                    })?)
                }
            }
        }
        let element = element.ok_or("a variable has no type")?;
        let name = lexer.name()?;
        let mut size = count * element.bytes() as u64;
        let align = align.unwrap_or(size);
        while lexer.eat("[") {
            size = size.saturating_mul(if lexer.peek() == "]" { 0 } else { lexer.integer()? });
            lexer.expect("]")?;
        }
        let initializers = if lexer.eat("=") { initializers(lexer, element)? } else { Vec::new() };
        let size = size.max((initializers.len() * element.bytes()) as u64);
        if size > SIZE_LIMIT || align > SIZE_LIMIT || !align.is_power_of_two() {
            return Err(format!("`{name}` has an impossible size or alignment"));
        }
        Ok(Self { name, element, size: size as usize, align: align as usize, initializers })
    }
}

fn initializers<'t>(lexer: &mut Lexer<'t>, element: Type) -> Parsed<Vec<Initializer<'t>>> {
    let one = |lexer: &mut Lexer<'t>| {
        if lexer.eat("generic") {
            lexer.expect("(")?;
            let name = lexer.name()?;
            lexer.expect(")")?;
            return Ok(Initializer::Address(name, lexer.displacement()?));
        }
        match Arg::scalar(lexer)? {
            Arg::Name(name, displacement) => Ok(Initializer::Address(name, displacement)),
            other => other
                .literal(element)
                .map(Initializer::Bits)
                .ok_or_else(|| "bad initializer".to_string()),
        }
    };
    if lexer.eat("{") { lexer.list("}", one) } else { Ok(vec![one(lexer)?]) }
}
