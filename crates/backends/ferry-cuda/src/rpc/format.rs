//! A `printf` format, whose arguments lie in bytes from the GPU, each at its natural alignment.
//!
//! The C library converts one value at a time, from a specification that is put together here. So it never sees `%n`,
//! nor a conversion that it has no argument for.

use std::ffi::{CStr, CString, c_int};
use std::ops::Range;

pub struct Format<'a> {
    pieces: Vec<Piece<'a>>,
    arguments_len: usize,
}

enum Piece<'a> {
    Text(&'a [u8]),
    Conversion { flags: &'a [u8], width: Number, precision: Number, length: &'a [u8], letter: u8, value: Range<usize> },
}

enum Number {
    Given(c_int),
    Argument(Range<usize>),
}

#[derive(Clone, Copy)]
enum Value<'a> {
    Integer(u64),
    Float(f64),
    String(&'a CStr),
}

fn take_while<'a>(text: &mut &'a [u8], is_wanted: impl Fn(&u8) -> bool) -> &'a [u8] {
    text.split_off(..text.iter().take_while(|byte| is_wanted(byte)).count()).unwrap_or_default()
}

fn takes(text: &mut &[u8], byte: u8) -> bool {
    text.first() == Some(&byte) && text.split_off_first().is_some()
}

fn word(arguments: &[u8], place: &Range<usize>) -> u64 {
    arguments.get(place.clone()).unwrap_or_default().iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

impl<'a> Format<'a> {
    /// What is no conversion of C's stays text.
    pub fn parse(text: &'a [u8]) -> Self {
        let mut rest = CStr::from_bytes_until_nul(text).map_or(text, CStr::to_bytes);
        let mut format = Self { pieces: Vec::new(), arguments_len: 0 };
        while !rest.is_empty() {
            let start = rest;
            let piece = match takes(&mut rest, b'%') {
                true => format.conversion(&mut rest).unwrap_or(Piece::Text(&start[..start.len() - rest.len()])),
                false => Piece::Text(take_while(&mut rest, |&byte| byte != b'%')),
            };
            format.pieces.push(piece);
        }
        format
    }

    fn conversion(&mut self, rest: &mut &'a [u8]) -> Option<Piece<'a>> {
        let flags = take_while(rest, |byte| b"-+ #0'".contains(byte));
        let width = self.number(rest);
        let precision = if takes(rest, b'.') { self.number(rest) } else { Number::Given(-1) };
        let length = take_while(rest, |byte| b"hljztL".contains(byte));
        let letter = *rest.split_off_first()?;
        let (length, len): (&[u8], _) = match letter {
            b'%' => return Some(Piece::Text(b"%")),
            b'd' | b'i' | b'o' | b'u' | b'x' | b'X' | b'b' | b'B' => match length {
                b"" | b"h" | b"hh" => (length, 4),
                _ => (b"ll", 8),
            },
            // A GPU's `long double` is a `double`, and its C library has no wide characters.
            b'a' | b'A' | b'e' | b'E' | b'f' | b'F' | b'g' | b'G' | b'p' | b's' | b'n' => (b"", 8),
            b'c' => (b"", 4),
            _ => return None,
        };
        let value = self.argument(len);
        Some(if letter == b'n' {
            Piece::Text(b"")
        } else {
            Piece::Conversion { flags, width, precision, length, letter, value }
        })
    }

    fn number(&mut self, rest: &mut &[u8]) -> Number {
        if takes(rest, b'*') {
            return Number::Argument(self.argument(size_of::<c_int>()));
        }
        let append = |number: c_int, digit: &u8| number.saturating_mul(10).saturating_add((digit - b'0').into());
        Number::Given(take_while(rest, u8::is_ascii_digit).iter().fold(0, append))
    }

    fn argument(&mut self, len: usize) -> Range<usize> {
        let start = self.arguments_len.next_multiple_of(len);
        self.arguments_len = start + len;
        start..self.arguments_len
    }

    pub fn arguments_len(&self) -> usize {
        self.arguments_len
    }

    /// Those of each `%s` that are not null.
    pub fn string_addresses(&self, arguments: &[u8]) -> Vec<u64> {
        let addresses = self.pieces.iter().filter_map(|piece| match piece {
            Piece::Conversion { letter: b's', value, .. } => Some(word(arguments, value)),
            _ => None,
        });
        addresses.filter(|&address| address != 0).collect()
    }

    /// `strings` are those at the [`string_addresses`](Self::string_addresses), each with its NUL. `None` if the C
    /// library refuses a conversion.
    pub fn apply(&self, arguments: &[u8], strings: &[Vec<u8>]) -> Option<Vec<u8>> {
        let (mut text, mut strings) = (Vec::new(), strings.iter());
        for piece in &self.pieces {
            match piece {
                Piece::Text(piece) => text.extend(*piece),
                Piece::Conversion { flags, width, precision, length, letter, value } => {
                    let numbers = [width, precision].map(|number| match number {
                        Number::Given(number) => *number,
                        Number::Argument(place) => word(arguments, place) as c_int,
                    });
                    let value = match (letter.to_ascii_lowercase(), word(arguments, value)) {
                        (b's', 0) => Value::String(c"(null)"),
                        (b's', _) => Value::String(CStr::from_bytes_until_nul(strings.next()?).ok()?),
                        (b'a' | b'e' | b'f' | b'g', bits) => Value::Float(f64::from_bits(bits)),
                        (_, bits) => Value::Integer(bits),
                    };
                    let specification = CString::new([b"%", *flags, b"*.*", length, &[*letter]].concat()).ok()?;
                    text.extend(convert(&specification, numbers, value)?);
                }
            }
        }
        Some(text)
    }
}

fn convert(specification: &CStr, [width, precision]: [c_int; 2], value: Value<'_>) -> Option<Vec<u8>> {
    let mut text = vec![0_u8; 64];
    loop {
        let (to, room, format) = (text.as_mut_ptr().cast(), text.len(), specification.as_ptr());
        // SAFETY: the specification takes a width, a precision and a value of this class. Integers of every length
        // are passed in a whole register.
        let len = unsafe {
            match value {
                Value::Integer(value) => libc::snprintf(to, room, format, width, precision, value),
                Value::Float(value) => libc::snprintf(to, room, format, width, precision, value),
                Value::String(value) => libc::snprintf(to, room, format, width, precision, value.as_ptr()),
            }
        };
        let len = usize::try_from(len).ok()?;
        text.resize(if len < room { len } else { len + 1 }, 0);
        if len < room {
            return Some(text);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn print(format: &str, arguments: &[&[u8]], strings: &[&str]) -> String {
        let (format, arguments) = (Format::parse(format.as_bytes()), arguments.concat());
        assert_eq!(
            (format.arguments_len(), format.string_addresses(&arguments).len()),
            (arguments.len(), strings.len())
        );
        let strings = Vec::from_iter(strings.iter().map(|string| [string.as_bytes(), b"\0"].concat()));
        String::from_utf8(format.apply(&arguments, &strings).unwrap()).unwrap()
    }

    #[test]
    fn arguments_lie_at_their_natural_alignment() {
        let arguments: [&[u8]; _] =
            [&(-7_i32).to_le_bytes(), &[0xff; 4], &(1_u64 << 40).to_le_bytes(), &[65, 0, 0, 0], &[1, 1, 0, 0]];
        assert_eq!(print("%d %zu %c %hhu%%", &arguments, &[]), "-7 1099511627776 A 1%");
    }

    #[test]
    fn widths_and_precisions_can_be_arguments() {
        let arguments: [&[u8]; _] = [&(-8_i32).to_le_bytes(), &2_i32.to_le_bytes(), &2.5_f64.to_le_bytes()];
        assert_eq!(print("%+*.*Lf|", &arguments, &[]), "+2.50   |");
        assert_eq!(print("%05d %.f", &[&7_u64.to_le_bytes(), &3.25_f64.to_le_bytes()], &[]), "00007 3");
        assert_eq!(print("%200d", &[&[0; 4]], &[]), format!("{:200}", 0));
    }

    #[test]
    fn a_null_string_is_not_fetched() {
        assert_eq!(print("%s %.2s", &[&[0; 8], &[1; 8]], &["%d%n"]), "(null) %d");
    }

    #[test]
    fn nothing_is_stored_for_n() {
        assert_eq!(print("a%lnb%d", &[&[1; 8], &[5, 0, 0, 0]], &[]), "ab5");
    }

    #[test]
    fn what_is_no_conversion_stays_text() {
        assert_eq!(print("%1$s %y %m 100%", &[], &[]), "%1$s %y %m 100%");
        assert_eq!(print("one\0%s", &[], &[]), "one");
    }
}
