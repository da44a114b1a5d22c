//! Sizes on the command line.

/// Bytes, or with K, M or G (and optionally B or iB) powers of 1024 as in nccl-tests.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let shift = match unit.trim_start() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let shift = shift.filter(|_| !digits.is_empty());
    let shift = shift.ok_or("expected a whole number of bytes, or one with K, M or G")?;
    let bytes = digits.parse::<isize>().ok().and_then(|number| number.checked_mul(1 << shift));
    Ok(bytes.ok_or("larger than the address space")? as u64)
}

#[cfg(test)]
mod tests {
    use super::parse_bytes;

    #[test]
    fn suffixes_are_powers_of_1024() {
        assert_eq!(parse_bytes("12"), Ok(12));
        assert_eq!(parse_bytes("4k"), Ok(4096));
        assert_eq!(parse_bytes("3 MiB"), Ok(3 << 20));
        assert_eq!(parse_bytes("8GB"), Ok(8 << 30));
        for bad in ["", "M", "-1", "1.5M", "1X", "9999999999G"] {
            assert!(parse_bytes(bad).is_err(), "{bad}");
        }
    }
}
