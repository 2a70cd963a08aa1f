//! The kinds of event that the log can show, and how a user names them.

bitflags::bitflags! {
    /// What the log shows. The bits are those of LLVM's `LIBOMPTARGET_INFO`.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Info: u32 {
        /// Each construct and its items.
        const ARGUMENTS = 0x1;
        /// Items that found a mapping, with its counts.
        const LOOKUPS = 0x2;
        /// The table after each construct, on a failure and at exit.
        const TABLE = 0x4;
        /// Mappings that are made and removed.
        const MAPPINGS = 0x8;
        const KERNELS = 0x10;
        const TRANSFERS = 0x20;
        /// Items without a device copy.
        const ABSENT = 0x40;
        /// Lines end in LLVM's words for their event. A number asks for this, as scripts written for LLVM give one.
        const LLVM = 1 << 31;
    }
}

impl Info {
    pub fn from_mask(bits: u32) -> Self {
        let info = Self::from_bits_truncate(bits) - Self::LLVM;
        if info.is_empty() { info } else { info | Self::LLVM }
    }

    /// Reads numbers and lower-case words, separated by commas, bars, plus signs or spaces.
    pub fn parse(text: &str) -> Option<Self> {
        text.split([',', '|', '+', ' ']).filter(|part| !part.is_empty()).try_fold(Self::empty(), |info, part| {
            let number = match part.strip_prefix("0x") {
                Some(digits) => i64::from_str_radix(digits, 16),
                None => part.parse(),
            };
            let more = match (number, part) {
                (Ok(bits), _) => Self::from_mask(bits as u32),
                (_, "all") => Self::all() - Self::LLVM,
                (_, "none") => Self::empty(),
                (_, word) => Self::from_name(&word.to_ascii_uppercase())?,
            };
            Some(info | more)
        })
    }
}

#[test]
fn numbers_and_words_are_read() {
    assert_eq!(Info::parse("-1"), Some(Info::all()));
    assert_eq!(Info::parse("4294967295"), Info::parse("all, llvm"));
    assert_eq!(Info::parse("0x30"), Info::parse("transfers, kernels, llvm"));
    assert_eq!(Info::parse("table|1"), Some(Info::TABLE | Info::ARGUMENTS | Info::LLVM));
    assert_eq!(Info::parse("maybe"), None);
}
