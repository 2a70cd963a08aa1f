//! The README's chart, as SVG.

use ferry_tests::toolchain::NEWEST;

const LEFT: f64 = 140.0;
const TOP: usize = 44;
const DECADE: f64 = 160.0;
const ROW: usize = 22;

/// Bars on a logarithmic axis that starts at 1, longest first.
pub fn bars(ratios: &mut [(&str, f64)]) -> String {
    ratios.sort_by(|a, b| b.1.total_cmp(&a.1));
    let decades = ratios.first().map_or(1.0, |(_, ratio)| ratio.log10().max(1.0));
    let (width, bottom) = (LEFT + decades * DECADE + 70.0, TOP + ROW * ratios.len());
    let grid = (0..=decades as u32).map(|decade| {
        let x = LEFT + f64::from(decade) * DECADE;
        format!(
            "<path d='M{x} {}V{bottom}' stroke='#d0d7de'/><text x='{x}' y='{}' text-anchor='middle'>{}×</text>\n",
            TOP - 4,
            bottom + 16,
            10_u32.pow(decade)
        )
    });
    let rows = ratios.iter().zip((TOP..).step_by(ROW)).map(|((name, ratio), y)| {
        let (length, line) = (ratio.log10().max(0.0) * DECADE, y + 13);
        format!(
            "<text x='{}' y='{line}' text-anchor='end'>{name}</text>\
             <rect x='{LEFT}' y='{y}' width='{length:.1}' height='16' fill='#0969da'/>\
             <text x='{:.1}' y='{line}'>{ratio:.*}×</text>\n",
            LEFT - 8.0,
            LEFT + length + 6.0,
            usize::from(*ratio < 10.0)
        )
    });
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width:.0}' height='{}' font-family='sans-serif' \
         font-size='13' fill='#1f2328'>\n<rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='12' y='24' font-weight='bold'>Times faster than LLVM {NEWEST}, on the same binary (log scale)</text>\n\
         {}</svg>\n",
        bottom + 26,
        grid.chain(rows).collect::<String>()
    )
}
