//! The function of one construct: it fills the argument arrays, calls the runtime, and falls back to the host.

use std::collections::HashMap;
use std::mem::offset_of;

use ferry_abi::MapType;
use ferry_abi::layout::{Ident, KernelArgs};

use super::ir::{Address, Body, Field, Int, record};
use super::list::{List, Row, list};
use super::place::Frame;
use super::{Module, Symbol, check_name};
use crate::error::{Marked, Position, Result, refuse};
use crate::{Abi, Construct, Directive, Expr, Type};

const DEFAULT_DEVICE: Int = Int::Constant(-1);
const NO_TEAMS: &str = "i32 -1";
/// The version of [`KernelArgs`] whose kernels take their launch environment first.
const KERNEL_ARGS_VERSION: u32 = 3;
/// What every compiler puts in [`Ident::flags`].
const IDENT_FLAGS: u64 = 2;
/// The `mode` of `__tgt_target_teams_parallel` for `teams distribute parallel do`.
const PARALLEL_LOOP_MODE: &str = "i32 5";
/// The handle of a split transfer is followed by its device, or by this if nothing was issued.
const NOT_ISSUED: i64 = i64::MIN;
const HANDLE_SIZE: usize = 8;

struct Function<'m, 'a> {
    module: &'m mut Module<'a>,
    frame: Frame<'m>,
    construct: &'m Construct,
    position: Position,
}

/// The operands that most calls of the runtime share, each with its type.
struct Operands {
    device: String,
    count: String,
    /// Bases, begins, sizes and types.
    arrays: [Address; 4],
}

/// The clauses that shape a launch, as operands with their types. Zero leaves the choice to the runtime.
struct Geometry {
    teams: String,
    thread_limit: String,
    threads: String,
    /// The smaller of the last two.
    width: String,
    trip_count: String,
}

pub fn define<'m>(
    module: &'m mut Module<'_>,
    construct: &'m Construct,
    globals: &'m HashMap<&str, &Type>,
) -> Result<()> {
    construct.check()?;
    let mut frame = Frame { body: Body::default(), parameters: HashMap::new(), globals };
    for parameter in &construct.parameters {
        parameter.then(|parameter| {
            let name = &parameter.name;
            check_name(name)?;
            if frame.parameters.insert(name, &parameter.ty).is_some() || globals.contains_key(&**name) {
                refuse!("`{name}` is a parameter or a global already");
            }
            Ok(())
        })?;
    }
    let unknown = || Position { file: "unknown".into(), line: 0, column: 0 };
    let position = construct.position.clone().or_else(|| construct.name.mark.position()).unwrap_or_else(unknown);
    Function { module, frame, construct, position }.define()
}

impl Function<'_, '_> {
    fn define(mut self) -> Result<()> {
        let construct = self.construct;
        let list = list(&mut self.frame, construct, self.module.abi)?;
        let condition = self.clause(&construct.condition, i64::MIN)?;
        let device = self.clause(&construct.device, -1)?.unwrap_or(DEFAULT_DEVICE);
        let operands = self.operands(&list.rows, format!("i64 {device}"));
        let mut parameters: Vec<_> = construct.parameters.iter().map(|it| format!("ptr %{}", it.value.name)).collect();
        if construct.directive.launches() {
            let call = self.launch(&operands, &list.rows)?;
            self.skip_unless(condition, "host");
            let status = Int::Register(self.frame.body.effect(call));
            self.frame.body.branch("i32", status, "done", "host");
            self.frame.body.label("host");
            self.fall_back(&list.rows)?;
        } else if let Some(wait) = &construct.wait {
            let handle = Address("%.handle".into());
            parameters.push(handle.typed());
            self.frame.body.store(&format!("i64 {NOT_ISSUED}"), &handle, HANDLE_SIZE);
            self.skip_unless(condition, "done");
            self.issue(&operands, &list.rows, &handle);
            wait.then(|name| define_wait(self.module, name, &handle))?;
        } else {
            self.skip_unless(condition, "done");
            self.move_data(&operands, &list);
        }
        let Self { module, frame: Frame { mut body, .. }, .. } = self;
        body.statement("br label %.done");
        body.label("done");
        body.statement("ret void");
        module.define(&construct.name.value, &parameters, body)
    }

    /// The value of a clause that may not be below `least`.
    fn clause(&mut self, clause: &Option<Marked<Expr>>, least: i64) -> Result<Option<Int>> {
        let evaluate = |expr: &Expr| match expr.evaluate(&mut self.frame)? {
            Int::Constant(value) if value < least => refuse!("this must be at least {least}, not {value}"),
            value => Ok(value),
        };
        clause.as_ref().map(|clause| clause.then(evaluate)).transpose()
    }

    fn skip_unless(&mut self, condition: Option<Int>, label: &str) {
        if let Some(condition) = condition {
            self.frame.body.branch("i64", condition, label, "device");
            self.frame.body.label("device");
        }
    }

    fn operands(&mut self, rows: &[Row], device: String) -> Operands {
        let count = format!("i32 {}", rows.len());
        if rows.is_empty() {
            return Operands { device, count, arrays: std::array::from_fn(|_| Address::null()) };
        }
        for (index, Row { name, flags, .. }) in rows.iter().enumerate() {
            let mut words: Vec<_> =
                (*flags - MapType::MEMBER_OF).iter_names().map(|(word, _)| word.to_owned()).collect();
            words.extend(flags.parent().map(|parent| format!("MEMBER_OF({parent})")));
            self.frame
                .body
                .statement(format!("; item {index}: {} {}", name.escape_default(), words.join("|")).trim_end());
        }
        let column = |cell: fn(&Row) -> String| rows.iter().map(cell).collect::<Vec<_>>();
        let sizes = column(|row| format!("i64 {}", row.size));
        let arrays = [
            self.frame.body.array(&column(|row| row.base.typed())),
            self.frame.body.array(&column(|row| row.begin.typed())),
            match rows.iter().all(|row| row.size.constant().is_some()) {
                true => self.module.array("sizes", "i64", &sizes),
                false => self.frame.body.array(&sizes),
            },
            self.module.array("types", "i64", &column(|row| format!("i64 {}", row.flags.bits().cast_signed()))),
        ];
        Operands { device, count, arrays }
    }

    fn names(&mut self, rows: &[Row]) -> Address {
        let Position { file, line, column } = &self.position;
        let mut name = |row: &Row| self.module.text(&format!(";{};{file};{line};{column};;", row.name)).typed();
        let names: Vec<_> = rows.iter().map(&mut name).collect();
        if names.is_empty() { Address::null() } else { self.module.array("names", "ptr", &names) }
    }

    fn ident(&mut self) -> String {
        let Position { file, line, column } = &self.position;
        let text = format!(";{file};{};{line};{column};;", self.construct.name.value);
        let ident = record::<Ident>(&[
            Field::Int { offset: offset_of!(Ident, flags), bytes: 4, value: IDENT_FLAGS },
            Field::Int { offset: offset_of!(Ident, text_len), bytes: 4, value: text.len() as u64 },
            Field::Pointer { offset: offset_of!(Ident, text), value: &self.module.text(&text) },
        ]);
        self.module.constant("ident", ident.to_string()).typed()
    }

    /// The operands of the data calls that take a location, names and mappers.
    fn with_names(&mut self, operands: &Operands, rows: &[Row]) -> Vec<String> {
        let (ident, names) = (self.ident(), self.names(rows).typed());
        [vec![ident, operands.device.clone()], operands.items(), vec![names, Address::null().typed()]].concat()
    }

    fn move_data(&mut self, operands: &Operands, list: &List) {
        self.call_data(self.construct.directive, operands, &list.rows);
        for (row, pointer) in &list.answers {
            let body = &mut self.frame.body;
            let base = body.offset(&operands.arrays[0], Int::Constant(*row as i64 * 8));
            let answer = body.load_pointer(&base);
            body.store(&answer.typed(), pointer, 0);
        }
        // LLVM's runtime counts a lookup as a mapping, and no exit construct would name it again.
        if !list.lookups.is_empty() {
            let operands = self.operands(&list.lookups, operands.device.clone());
            self.call_data(Directive::ExitData, &operands, &list.lookups);
        }
    }

    fn call_data(&mut self, directive: Directive, operands: &Operands, rows: &[Row]) {
        let function = match directive {
            Directive::EnterData => "__tgt_target_data_begin",
            Directive::ExitData => "__tgt_target_data_end",
            _ => "__tgt_target_data_update",
        };
        let (function, arguments) = match self.module.abi {
            Abi::Classic => (function.to_owned(), [vec![operands.device.clone()], operands.items()].concat()),
            Abi::Current => (format!("{function}_mapper"), self.with_names(operands, rows)),
        };
        self.frame.body.statement(self.module.call("void", &function, &arguments));
    }

    /// The split has one form only, so it is the same in both ABIs.
    fn issue(&mut self, operands: &Operands, rows: &[Row], handle: &Address) {
        let arguments = [self.with_names(operands, rows), vec![handle.typed()]].concat();
        self.frame.body.statement(self.module.call("void", "__tgt_target_data_begin_mapper_issue", &arguments));
        self.frame.body.store(&operands.device, handle, HANDLE_SIZE);
    }

    /// Prepares the launch, and returns the instruction that makes it.
    fn launch(&mut self, operands: &Operands, rows: &[Row]) -> Result<String> {
        let construct = self.construct;
        let Some(kernel) = &construct.kernel else { refuse!("`{}` needs a `kernel`", construct.directive.words()) };
        let id = kernel.then(|kernel| self.module.kernel(kernel))?.typed();
        let geometry = self.geometry()?;
        Ok(match self.module.abi {
            Abi::Classic => self.classic_launch(id, operands, geometry),
            Abi::Current => self.current_launch(id, operands, geometry, rows),
        })
    }

    fn geometry(&mut self) -> Result<Geometry> {
        let construct = self.construct;
        let (teams, limit) = (self.clause(&construct.num_teams, 1)?, self.clause(&construct.thread_limit, 1)?);
        let (threads, trip_count) = (self.clause(&construct.num_threads, 1)?, self.clause(&construct.trip_count, 0)?);
        let body = &mut self.frame.body;
        let width = limit.into_iter().chain(threads).reduce(|limit, threads| body.min(limit, threads));
        let [teams, thread_limit, threads, width] =
            [teams, limit, threads, width].map(|it| body.narrow(it.unwrap_or(Int::ZERO)));
        let trip_count = format!("i64 {}", trip_count.unwrap_or(Int::ZERO));
        Ok(Geometry { teams, thread_limit, threads, width, trip_count })
    }

    fn classic_launch(&mut self, id: String, operands: &Operands, geometry: Geometry) -> String {
        let Geometry { teams, thread_limit, threads, .. } = geometry;
        let (function, geometry) = match self.construct.directive {
            Directive::Target => ("__tgt_target", Vec::new()),
            Directive::TargetTeams => ("__tgt_target_teams", vec![teams, thread_limit]),
            _ => ("__tgt_target_teams_parallel", vec![teams, thread_limit, threads, PARALLEL_LOOP_MODE.into()]),
        };
        let arguments = [vec![operands.device.clone(), id], operands.items(), geometry].concat();
        self.module.call("i32", function, &arguments)
    }

    fn current_launch(&mut self, id: String, operands: &Operands, geometry: Geometry, rows: &[Row]) -> String {
        let Geometry { teams, width, trip_count, .. } = geometry;
        let teams = if self.construct.directive == Directive::Target { NO_TEAMS.into() } else { teams };
        let (ident, names) = (self.ident(), self.names(rows));
        let [bases, begins, sizes, types] = &operands.arrays;
        let (body, ty) = (&mut self.frame.body, format!("[{} x i8]", size_of::<KernelArgs>()));
        let block: Address = body.effect(format_args!("alloca {ty}, align {}", align_of::<KernelArgs>())).into();
        for (offset, operand) in [
            (0, format!("{ty} zeroinitializer")),
            (offset_of!(KernelArgs, head.version), format!("i32 {KERNEL_ARGS_VERSION}")),
            (offset_of!(KernelArgs, head.count), operands.count.clone()),
            (offset_of!(KernelArgs, head.arrays.bases), bases.typed()),
            (offset_of!(KernelArgs, head.arrays.begins), begins.typed()),
            (offset_of!(KernelArgs, head.arrays.sizes), sizes.typed()),
            (offset_of!(KernelArgs, head.arrays.types), types.typed()),
            (offset_of!(KernelArgs, head.arrays.names), names.typed()),
            (offset_of!(KernelArgs, head.trip_count), trip_count),
            (offset_of!(KernelArgs, teams), teams.clone()),
            (offset_of!(KernelArgs, threads), width.clone()),
        ] {
            body.store(&operand, &block, offset);
        }
        let arguments = [ident, operands.device.clone(), teams, width, id, block.typed()];
        self.module.call("i32", "__tgt_target_kernel", &arguments)
    }

    fn fall_back(&mut self, rows: &[Row]) -> Result<()> {
        let (body, module) = (&mut self.frame.body, &mut *self.module);
        let Some(fallback) = &self.construct.fallback else {
            let name = &self.construct.name.value;
            let message = format!("error: `{name}` did not run on a device, and it has no host fallback\n");
            let arguments = ["i32 2".into(), module.text(&message).typed(), format!("i64 {}", message.len())];
            body.effect(module.call("i64", "write", &arguments));
            body.statement(module.call("void", "abort", &[]));
            return Ok(());
        };
        let mut arguments = Vec::new();
        for row in rows.iter().filter(|row| row.flags.contains(MapType::TARGET_PARAM)) {
            let mut argument = row.base.clone();
            if row.flags.contains(MapType::PRIVATE) {
                argument = body.effect(format_args!("alloca i8, i64 {}, align 16", row.size)).into();
                let copy = [argument.typed(), row.begin.typed(), format!("i64 {}", row.size)];
                body.effect(module.call("ptr", "memcpy", &copy));
            }
            arguments.push(argument.typed());
        }
        fallback.then(|name| module.claim(name, Symbol::Fallback(arguments.len())))?;
        body.statement(module.call("void", &fallback.value, &arguments));
        Ok(())
    }
}

impl Operands {
    fn items(&self) -> Vec<String> {
        [self.count.clone()].into_iter().chain(self.arrays.iter().map(Address::typed)).collect()
    }
}

/// Waiting twice is harmless.
fn define_wait(module: &mut Module<'_>, name: &str, handle: &Address) -> Result<()> {
    let mut body = Body::default();
    let slot = body.offset(handle, Int::Constant(HANDLE_SIZE as i64));
    let device = body.load_int(&slot, 8, true);
    let issued = body.subtract(device, Int::Constant(NOT_ISSUED))?;
    body.branch("i64", issued, "done", "wait");
    body.label("wait");
    body.statement(module.call(
        "void",
        "__tgt_target_data_begin_mapper_wait",
        &[format!("i64 {device}"), handle.typed()],
    ));
    body.store(&format!("i64 {NOT_ISSUED}"), &slot, 0);
    body.statement("br label %.done");
    body.label("done");
    body.statement("ret void");
    module.define(name, &[handle.typed()], body)
}
