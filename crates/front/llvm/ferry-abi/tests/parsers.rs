//! Each parser reads back what a compiler would write, and survives what none would.

use std::collections::BTreeSet;
use std::ffi::CString;

use ferry_abi::layout::{BinaryDescriptor, Ident, MapArrays};
use ferry_abi::notation::{NOTATION, location};
use ferry_abi::{Clauses, Dialect, Dialects, MapType, Registration, compiler_versions, container};
use ferry_model::{
    ConstructKind, DecodeError, Directive, EntryKind, HostAddr, Items, Library, Location, MAX_DIMENSIONS, Name,
    Position, Requires, Role,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const BASE: usize = 0x10000;

/// Words that lie at the edges where arithmetic breaks.
fn edgy_word() -> impl Strategy<Value = u64> {
    let near_a_power = (0..64_u32, -2..3_i64).prop_map(|(bit, off)| (1_u64 << bit).wrapping_add_signed(off));
    prop_oneof![4 => 0..10_u64, 1 => any::<u64>(), 1 => near_a_power]
}

fn container(payload: &[u8]) -> Vec<u8> {
    let words = [72 + payload.len(), 32, 40, 0, 0, 0, 72, payload.len()].map(usize::to_le_bytes);
    [b"\x10\xff\x10\xad\x01\0\0\0", words.as_flattened(), payload].concat()
}

fn payload() -> impl Strategy<Value = Vec<u8>> {
    let starts: &[&[u8]] = &[b"", b"\x7fELF\x02\x01\x01", b"BC\xc0\xde", b".target sm_90 .entry", b"\x10\xff\x10\xad"];
    (select(starts), vec(any::<u8>(), 0..100)).prop_map(|(start, rest)| [start, &rest].concat())
}

/// The pieces that the parsers of texts look for, in any order.
fn jumble() -> impl Strategy<Value = CString> {
    let pieces = b"; ; ;; 7 -1 99999999999 a.f90 FIRModule _Q loc( \" _l __omp_offloading_ _ \xff \xc3\xa9";
    let pieces: Vec<_> = pieces.split(|&byte| byte == b' ').collect();
    vec(select(pieces), 0..14).prop_map(|pieces| CString::new(pieces.concat()).unwrap())
}

fn library(words: &[u64], len: usize) -> Result<Library<'static>, DecodeError> {
    let entries_begin = words.as_ptr().cast::<u8>();
    let entries_end = entries_begin.wrapping_add(len);
    // SAFETY: the table has at least `len` bytes, and its names are live.
    unsafe {
        Registration::decode(&BinaryDescriptor { image_count: 0, images: std::ptr::null(), entries_begin, entries_end })
            .map(|it| it.library)
    }
}

/// Decodes an update whose last item is strided. The records are followed by the rest of a stack frame.
fn update(
    dialect: Dialect,
    before: &[(usize, i64)],
    (size, is_constant): (i64, bool),
    records: &[[u64; 3]],
    frame: [u64; 3],
) -> Result<Items, DecodeError> {
    let memory = [records, &[frame; MAX_DIMENSIONS + 2]].concat();
    let parent = if before.is_empty() { MapType::empty() } else { MapType::member_of(0) };
    let mut bases = vec![HostAddr(BASE); before.len() + 1];
    let begins: Vec<_> = before.iter().map(|it| HostAddr(it.0)).chain([HostAddr::of(memory.as_ptr())]).collect();
    let sizes: Vec<_> = before.iter().map(|it| it.1).chain([size]).collect();
    let mut types = vec![parent | MapType::TO; bases.len()];
    types[0] = MapType::empty();
    types[before.len()] = parent | MapType::TO | MapType::NON_CONTIG;
    let arrays = MapArrays::plain(bases.as_mut_ptr(), begins.as_ptr(), sizes.as_ptr(), types.as_ptr());
    static DIALECTS: Dialects = Dialects::new();
    let (mut items, constants) = (Items::default(), [HostAddr::of(types.as_ptr()), HostAddr::of(sizes.as_ptr())]);
    let constants = &constants[..1 + usize::from(is_constant)];
    constants.iter().for_each(|&it| DIALECTS.add(it, it.0..it.0 + 1, dialect));
    // SAFETY: the arrays have one length, and an update reads no host data.
    let clauses =
        unsafe { Clauses::new(ConstructKind::Update, (types.len(), arrays), Location::default(), false, &DIALECTS) };
    let decoded = clauses.decode(&mut items);
    constants.iter().for_each(|&it| DIALECTS.remove(it));
    decoded.map(|()| items)
}

/// One dimension of a section: `[offset:count:step]` of an extent that is `spare` longer than it must be.
#[derive(Debug, Clone, Copy)]
struct Subscript {
    offset: u64,
    count: u64,
    step: u64,
    spare: u64,
}

fn subscripts() -> impl Strategy<Value = Vec<Subscript>> {
    let one = (0..3_u64, 1..4_u64, 1..3_u64, 1..3_u64);
    vec(one.prop_map(|(offset, count, step, spare)| Subscript { offset, count, step, spare }), 1..5)
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Encoding {
    RecordCount,
    /// Clang's slip when the innermost length is a variable.
    InnermostBytes,
    /// After clang 22.
    ByteOffsets,
}

fn config() -> ProptestConfig {
    ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_container_holds_any_payload(payload in payload()) {
        let bytes = container(&payload);
        prop_assert_eq!(container::image(&bytes).unwrap().bytes, &payload);
        prop_assert_eq!(container::find_all(&bytes.repeat(3)).len(), 3);
    }

    #[test]
    fn a_damaged_container_yields_only_its_own_bytes(payload in payload(), damage in vec((1..9_usize, edgy_word()), 0..3), cut: Index) {
        let mut bytes = container(&payload);
        for (field, word) in damage {
            bytes[8 * field..][..8].copy_from_slice(&word.to_le_bytes());
        }
        for bytes in [&bytes[..], &bytes[..cut.index(bytes.len())]] {
            for image in container::find_all(bytes).into_iter().chain(container::image(bytes)) {
                let (inner, outer) = (image.bytes.as_ptr_range(), bytes.as_ptr_range());
                prop_assert!(outer.start <= inner.start && inner.end <= outer.end);
                prop_assert!(compiler_versions(image.bytes).is_empty() && image.functions().is_none_or(|names| names.len() < 3));
            }
        }
    }

    #[test]
    fn an_entry_table_is_read_in_either_layout(
        entries in vec((0..5_usize, "[a-z_]{1,9}", 1..1000_u64), 0..16),
        versioned: bool,
        cut in 1..32_usize,
    ) {
        let names: Vec<_> = entries.iter().map(|(_, name, _)| CString::new(name.as_str()).unwrap()).collect();
        let (mut words, mut expected, mut requires) = (Vec::new(), Vec::new(), Requires::empty());
        for (&(kind, _, size), name) in entries.iter().zip(&names) {
            let variable = EntryKind::Variable { size: size as usize };
            let kinds = [(EntryKind::Kernel, 0, 0), (EntryKind::Constructor, 0, 2), (EntryKind::Indirect, 8, 8), (variable, size, 0)];
            let (address, size, flags, data) = match kinds.get(kind) {
                Some(&(kind, size, flags)) => {
                    expected.push((kind, name.clone()));
                    (BASE as u64, size, flags, 0)
                }
                None => {
                    requires = Requires::UNIFIED_SHARED_MEMORY;
                    (0, 0, 0x10, 8)
                }
            };
            let name = HostAddr::of(name.as_ptr()).0 as u64;
            match versioned {
                true => words.extend([0, 0x1_0001 | flags << 32, address, name, size, data, 0]),
                false => words.extend([address, name, size, flags | data << 32]),
            }
        }
        let read = library(&words, 8 * words.len()).unwrap();
        prop_assert_eq!(read.requires, requires);
        prop_assert_eq!(Vec::from_iter(read.entries.into_iter().map(|entry| (entry.kind, entry.name))), expected);
        if !words.is_empty() {
            prop_assert!(library(&words, 8 * words.len() - cut).is_err());
        }
    }

    #[test]
    fn positions_and_names_are_read_back(
        file in r"[a-z/ ;.é]{1,12}\.(c|cpp)",
        word in r"[a-z_]{1,6}(\[0:n\]|\.f|->mod|\[i ? 1 : 2\])?",
        line in 1..=u32::MAX,
        column: u32,
    ) {
        let [place, name] = [(&file, &word), (&word, &file.replace(';', ""))]
            .map(|(first, second)| CString::new(format!(";{first};{second};{line};{column};;")).unwrap());
        let ident = Ident { reserved: 0, flags: 2, reserved_too: 0, text_len: 0, text: place.as_ptr() };
        // SAFETY: both texts outlive their use.
        let (location, name) = unsafe { (location(&ident), Name::new(name.as_ptr(), &NOTATION)) };
        prop_assert_eq!(name.expression(), Some(word.clone()));
        prop_assert_eq!(location.position(), Some(Position { file, function: word, line, column }));
    }

    #[test]
    fn any_text_will_do_as_a_position_or_a_name(text in jumble()) {
        let ident = Ident { reserved: 0, flags: 2, reserved_too: 0, text_len: 0, text: text.as_ptr() };
        // SAFETY: the text outlives its use.
        let (location, name) = unsafe { (location(&ident), Name::new(text.as_ptr(), &NOTATION)) };
        prop_assert!(location.position_of(name).into_iter().chain(name.declaration()).all(|it| it.line != 0));
        prop_assert_ne!(name.expression(), Some(String::new()));
        prop_assert!(Position::of_kernel(&text, [name]).is_none_or(|it| it.column == 0));
    }

    #[test]
    fn a_strided_section_has_exactly_its_elements(
        mut subscripts in subscripts(),
        element in select(&[1_u64, 2, 4, 8, 24][..]),
        encoding in select(&[Encoding::RecordCount, Encoding::InnermostBytes, Encoding::ByteOffsets][..]),
        frame in select(&[[0; 3], [u64::MAX; 3], [0x7fff_0000_0000; 3]][..]),
        is_signed in prop::bool::weighted(0.7),
    ) {
        prop_assume!(is_signed || element > 1);
        let signed = if encoding == Encoding::ByteOffsets { Dialect::Since23 } else { Dialect::UpTo22 };
        let (mut unit, mut records, mut bytes) = (element, vec![[0, 1, element]], BTreeSet::from_iter(0..element));
        for (depth, subscript) in subscripts.iter_mut().rev().enumerate() {
            if depth > 0 && subscript.offset > 0 && encoding != Encoding::ByteOffsets {
                // Up to clang 22, the two cannot be sent together.
                subscript.step = 1;
            }
            let Subscript { offset, count, step, spare } = *subscript;
            bytes = (0..count).flat_map(|index| bytes.iter().map(move |byte| byte + (offset + index * step) * unit)).collect();
            records.push([if encoding == Encoding::ByteOffsets { offset * unit } else { offset }, count, step * unit]);
            unit *= offset + (count - 1) * step + 1 + spare;
        }
        let size = if encoding == Encoding::InnermostBytes { records[1][1] * element } else { records.len() as u64 };
        if encoding == Encoding::ByteOffsets {
            records[0] = [0, element, 1];
        }
        records.reverse();
        // A length of a few bytes that counts the records up to a dimension of one element cannot be told from a count.
        let lookalike = records.get(size as usize - 1).is_some_and(|it| it[0] == 0 && (it[1] == 1 || it[2] == 1));
        prop_assume!(encoding != Encoding::InnermostBytes || !lookalike);
        // `m[i:1][0:1]...` of one whole row starts as `a[i:1:k]` does. Unless it has a step, clang sends it as contiguous.
        prop_assume!(encoding != Encoding::InnermostBytes || records.len() == 2 || records[0][1] != 1 || records[1] != [0, 1, size]);
        let size = (size as i64, encoding != Encoding::InnermostBytes);
        let items = match update(if is_signed { signed } else { Dialect::Unknown }, &[], size, &records, frame) {
            Err(error) if error.help == "build with -g" && encoding == Encoding::InnermostBytes => return Ok(()),
            decoded => decoded.unwrap(),
        };
        let moved = items.strided(&items[0]).runs().flat_map(|run| (run.begin.0..run.end.0).map(|at| (at - BASE) as u64));
        prop_assert_eq!(moved.collect::<Vec<_>>(), Vec::from_iter(bytes), "{:?}", records);
    }

    #[test]
    fn any_records_give_a_section_or_a_refusal(
        records in vec([edgy_word(), edgy_word(), edgy_word()], 0..5),
        element in edgy_word(),
        size in prop::option::of(edgy_word()),
        members in vec((edgy_word(), edgy_word()), 0..3),
    ) {
        let members: Vec<_> = members.into_iter().map(|(begin, size)| (begin as usize, size as i64)).collect();
        let size = size.unwrap_or(records.len() as u64 + 1) as i64;
        match update(Dialect::UpTo22, &members, (size, false), &[&records[..], &[[0, 1, element]]].concat(), [0; 3]) {
            Ok(items) => {
                for shape in items.iter().filter(|item| item.role == Role::Strided).map(|item| items.strided(item)) {
                    prop_assert!(shape.runs().take(100).all(|run| shape.extent().covers(run)));
                }
            }
            Err(error) => prop_assert!(error.what.ends_with("is malformed") || error.help == "build with -g"),
        }
    }
}
