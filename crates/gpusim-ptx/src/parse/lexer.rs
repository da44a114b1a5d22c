use super::Parsed;

/// Splits PTX into words, quoted strings and single punctuation marks. The end is an empty token.
///
/// An opcode and its modifiers are one word, but each directive is its own even without a space.
pub(crate) struct Lexer<'t> {
    text: &'t str,
    token: &'t str,
    /// Where the current token ends.
    end: usize,
    line: u32,
}

const IS_WORD_BYTE: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < 256 {
        let c = byte as u8;
        table[byte] =
            c.is_ascii_alphanumeric() || matches!(c, b'_' | b'$' | b'%' | b'.') || c >= 0x80;
        byte += 1;
    }
    table
};

impl<'t> Lexer<'t> {
    pub fn new(text: &'t str, line: u32) -> Self {
        let mut lexer = Self { text, token: "", end: 0, line };
        lexer.next();
        lexer
    }

    pub fn peek(&self) -> &'t str {
        self.token
    }

    pub fn line(&self) -> u32 {
        self.line
    }

    /// Where the current token starts.
    pub fn offset(&self) -> usize {
        self.end - self.token.len()
    }

    pub fn next(&mut self) -> &'t str {
        self.skip_blanks();
        let bytes = self.text.as_bytes();
        let start = self.end;
        match bytes.get(start) {
            None => {}
            Some(b'"') => self.skip_past(1, "\""),
            Some(&first) if IS_WORD_BYTE[usize::from(first)] => loop {
                self.end += 1;
                match &bytes[self.end..] {
                    [b'.', ..] if first == b'.' => break,
                    [b':', b':', ..] => self.end += 1,
                    [byte, ..] if IS_WORD_BYTE[usize::from(*byte)] => {}
                    _ => break,
                }
            },
            Some(_) => self.end += 1,
        }
        std::mem::replace(&mut self.token, &self.text[start..self.end])
    }

    fn skip_blanks(&mut self) {
        loop {
            match &self.text.as_bytes()[self.end..] {
                [b'\n', ..] => (self.end, self.line) = (self.end + 1, self.line + 1),
                [b' ' | b'\t' | b'\r', ..] => self.end += 1,
                [b'/', b'/', ..] => self.skip_past(2, "\n"),
                [b'/', b'*', ..] => self.skip_past(2, "*/"),
                _ => return,
            }
        }
    }

    fn skip_past(&mut self, opener_len: usize, closer: &str) {
        let rest = &self.text[self.end + opener_len..];
        let len = rest.find(closer).map_or(rest.len(), |at| at + closer.len());
        self.line += rest[..len].bytes().filter(|&byte| byte == b'\n').count() as u32;
        self.end += opener_len + len;
    }

    pub fn skip_line(&mut self) {
        self.skip_past(0, "\n");
        self.next();
    }

    pub fn skip_statement(&mut self) {
        while !matches!(self.next(), ";" | "") {}
    }

    /// Skips from the current `{` past its partner, without the cost of making tokens.
    pub fn skip_braces(&mut self) -> Parsed<()> {
        let bytes = self.text.as_bytes();
        let mut depth = 1;
        while depth > 0 {
            let rest = &bytes[self.end..];
            let notable = |byte: &u8| matches!(byte, b'{' | b'}' | b'/' | b'"');
            let at = rest.iter().position(notable).ok_or("a `{` is never closed")?;
            self.line += rest[..at].iter().filter(|&&byte| byte == b'\n').count() as u32;
            self.end += at;
            match &rest[at..] {
                [b'/', b'/' | b'*', ..] => self.skip_blanks(),
                [b'"', ..] => self.skip_past(1, "\""),
                other => {
                    depth += i32::from(other[0] == b'{') - i32::from(other[0] == b'}');
                    self.end += 1;
                }
            }
        }
        self.next();
        Ok(())
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.token == token;
        if found {
            self.next();
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) {
            Ok(())
        } else {
            Err(format!("expected `{token}`, found `{}`", self.token))
        }
    }

    pub fn at_name(&self) -> bool {
        self.token.starts_with(|c: char| c.is_ascii_alphabetic() || matches!(c, '_' | '$' | '%'))
    }

    pub fn name(&mut self) -> Parsed<&'t str> {
        if self.at_name() {
            Ok(self.next())
        } else {
            Err(format!("expected a name, found `{}`", self.token))
        }
    }

    pub fn integer(&mut self) -> Parsed<u64> {
        let negative = self.eat("-");
        let token = self.next();
        let digits = token.strip_suffix('U').unwrap_or(token);
        let (digits, radix) = match digits.as_bytes() {
            [b'0', b'x' | b'X', ..] => (&digits[2..], 16),
            [b'0', b'b' | b'B', ..] => (&digits[2..], 2),
            [b'0', _, ..] => (digits, 8),
            _ => (digits, 10),
        };
        let value = u64::from_str_radix(digits, radix)
            .map_err(|_| format!("expected an integer, found `{token}`"))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// The `+N` or `-N` that may follow a name, or zero.
    pub fn displacement(&mut self) -> Parsed<u64> {
        if self.eat("+") || self.peek() == "-" { self.integer() } else { Ok(0) }
    }

    /// Items separated by commas, and then `closer`.
    pub fn list<T>(
        &mut self,
        closer: &str,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(closer) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}
