//! One channel's requests, step by step.

use std::convert::Infallible;
use std::ffi::CStr;

use ferry_device::{DeviceAddr, DeviceError, DeviceNum, Launch, Op, Result, Setup, pool};
use ferry_model::{Convention, Geometry, HostAddr};

use super::Server;
use super::transfers::Transfers;
use crate::channel::Channel;
use crate::process::{Activity, stdio};
use crate::wire::{self, Answer, Bytes, PIECE, Reply, Step, malformed};

pub struct Session<'a> {
    server: &'a Server,
    channel: Box<dyn Channel>,
    activity: &'a Activity,
    /// The kernel whose name `activity` holds.
    latest_kernel: Option<u64>,
    work: Transfers,
    answer: Answer,
    arguments: Vec<u64>,
    reply: Vec<u8>,
}

fn name(bytes: Bytes<'_>) -> Result<&CStr> {
    CStr::from_bytes_with_nul(bytes.0).map_err(malformed)
}

fn alignment(align: usize) -> Result<usize> {
    if align.is_power_of_two() && align <= pool::MAX_ALIGN { Ok(align) } else { Err(malformed("bad alignment")) }
}

impl<'a> Session<'a> {
    pub fn new(server: &'a Server, channel: Box<dyn Channel>, activity: &'a Activity) -> Result<Self> {
        let work = Transfers::new(server.service.device.queue()?, server.service.direct);
        let (answer, arguments, reply) = Default::default();
        Ok(Self { server, channel, activity, latest_kernel: None, work, answer, arguments, reply })
    }

    /// Returns when the channel fails, or a request cannot be understood.
    pub fn run(mut self) -> Result<Infallible> {
        let mut request = Vec::new();
        loop {
            self.channel.receive(&mut request)?;
            let (mut rest, mut understood) = (&request[..], Ok(()));
            while understood.is_ok() && !rest.is_empty() {
                understood = wire::next(&mut rest).and_then(|step| self.execute(step));
            }
            // The queue may still be reading the request.
            self.work.finish();
            self.activity.end();
            understood?;
            self.send_done()?;
        }
    }

    fn send_done(&mut self) -> Result<()> {
        let (answer, output) = (std::mem::take(&mut self.answer), stdio::take_output());
        let result = self.work.failure.take().map_or(Ok(answer), |error| Err(error.into()));
        self.reply.clear();
        let done = Reply::Done { output: Bytes(&output), downloaded: Bytes(self.work.downloaded()), result };
        wire::append(&mut self.reply, &done);
        self.work.forget_downloads();
        self.channel.send(&self.reply)
    }

    fn send_reply(&mut self, reply: &Reply<'_>) -> Result<()> {
        self.reply.clear();
        wire::append(&mut self.reply, reply);
        self.channel.send(&self.reply)
    }

    /// An error is the channel's or the request's. One of the device is kept for the reply.
    #[inline]
    fn execute(&mut self, step: Step<'_>) -> Result<()> {
        let (work, at) = (&mut self.work, DeviceAddr);
        match step {
            Step::Upload { to, data } => {
                work.push(Op::Upload { to: at(to), from: HostAddr::of(data.0), len: data.0.len() })
            }
            Step::Download { from, len } => work.download(at(from), len)?,
            Step::Store { to, word } => work.push(Op::Store { to: at(to), word }),
            Step::Move { to, from, len } => work.push(Op::Move { to: at(to), from: at(from), len }),
            Step::Fill { to, byte, len } => work.push(Op::Fill { to: at(to), byte, len }),
            Step::Holds { at: slot, word } => work.push(Op::Holds { at: at(slot), word }),
            Step::Undefined { at: first, len } => work.push(Op::Undefined { at: at(first), len }),
            Step::EndBatch => work.submit(),
            Step::UploadBulk { to, len } => work.receive(&mut *self.channel, at(to), len)?,
            Step::DownloadBulk { from, len } => {
                work.finish();
                if work.failure.is_none() {
                    self.send_reply(&Reply::Bulk)?;
                    self.work.send(&mut *self.channel, at(from), len)?;
                }
            }
            Step::UploadRows { to, width, data } => work.upload_rows(to, width, data.0)?,
            Step::DownloadRows { from, width, count } => work.download_rows(from, width, count)?,
            Step::MoveRows { to, from, width, count } => work.move_rows(to, from, width, count),
            Step::SendTo { peer, from, len } => work.send(&mut *self.channel.to_peer(peer)?, at(from), len)?,
            Step::ReceiveFrom { peer, to, len } => work.receive(&mut *self.channel.to_peer(peer)?, at(to), len)?,
            Step::Launch { kernel, arguments, convention, geometry } => {
                self.launch(kernel, arguments, convention, &geometry)?;
            }
            Step::Mark => {
                work.finish();
                self.send_reply(&Reply::Reached)?;
            }
            _ => self.answer_step(step)?,
        }
        Ok(())
    }

    #[inline]
    fn launch(&mut self, id: u64, arguments: Bytes<'_>, convention: Convention, geometry: &Geometry) -> Result<()> {
        self.arguments.clear();
        self.arguments.extend(arguments.words()?);
        if convention != Convention::Plain && self.arguments.is_empty() {
            return Err(malformed("the launch environment is not among the arguments"));
        }
        self.work.submit();
        let kernel = self.server.modules.with_kernel(id, |kernel| {
            if self.latest_kernel.replace(id) != Some(id) {
                self.activity.set_name(kernel.name.to_bytes());
            }
            kernel.handle
        })?;
        self.activity.begin();
        let launch = Launch { kernel, arguments: &mut self.arguments, convention, geometry, nowait: false };
        // SAFETY: a client sends a kernel its own arguments.
        self.work.attempt(|queue| unsafe { queue.launch(launch) });
        Ok(())
    }

    /// The steps that have an answer.
    #[inline(never)]
    fn answer_step(&mut self, step: Step<'_>) -> Result<()> {
        let mut image = match step {
            Step::Fit { len } | Step::Load { len, .. } => self.receive_image(len)?,
            _ => Vec::new(),
        };
        let (service, modules) = (&self.server.service, &self.server.modules);
        let device = &*service.device;
        self.work.finish();
        self.work.attempt(|queue| {
            let nothing = |()| Answer::Nothing;
            self.answer = match step {
                Step::Note(note) => {
                    let handler =
                        service.notes.as_ref().ok_or_else(|| DeviceError::new("the device takes no notes"))?;
                    Answer::Note(handler(note.0))
                }
                Step::Allocate { len, align } => Answer::Number(device.allocate(len, alignment(align)?)?.0),
                Step::Release { address, len, align } => {
                    // SAFETY: a client releases only a live allocation that nothing uses.
                    unsafe { device.release(DeviceAddr(address), len, alignment(align)?) };
                    Answer::Nothing
                }
                Step::Trim => {
                    device.trim();
                    Answer::Nothing
                }
                Step::Fit { .. } => Answer::Number(device.fit(&ferry_model::Image::new(&image))?.into()),
                Step::Load { libraries, number, device_count, .. } => {
                    let setup = Setup { number: DeviceNum(number), device_count };
                    let module = modules.load(device, &mut image, libraries.0, setup)?;
                    service.images.iter().try_for_each(|it| it.loaded(module, &image, &*modules.get(module)?))?;
                    Answer::Number(module)
                }
                Step::Variable { module, name: text } => match modules.get(module)?.variable(name(text)?)? {
                    Some(symbol) => Answer::Symbol { address: symbol.address.0, size: symbol.size },
                    None => Answer::Nothing,
                },
                Step::Kernel { module, name: text } => {
                    modules.find_kernel(module, name(text)?)?.map_or(Answer::Nothing, Answer::Number)
                }
                Step::Share { module, name: text, first } => {
                    modules.get(module)?.share(name(text)?, DeviceAddr(first)).map(nothing)?
                }
                Step::Start { module, indirect } => {
                    let words: Vec<_> = indirect.words()?.collect();
                    let pair = |&[host, device]: &[u64; 2]| (HostAddr(host as usize), DeviceAddr(device));
                    let pairs: Vec<_> = words.as_chunks().0.iter().map(pair).collect();
                    service.images.iter().for_each(|it| it.starting(&pairs));
                    modules.get(module)?.start(queue, &pairs).and(queue.finish()).map(nothing)?
                }
                Step::Stop { module } => modules.get(module)?.stop(queue).map(nothing)?,
                Step::Unload { module } => {
                    service.images.iter().for_each(|it| it.unloading(module));
                    modules.unload(module);
                    Answer::Nothing
                }
                _ => unreachable!("`execute` has dealt with the other steps"),
            };
            Ok(())
        });
        Ok(())
    }

    /// The buffer grows as the bytes come, so a wrong length costs no memory.
    fn receive_image(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut image = Vec::new();
        while let start = image.len()
            && start < len
        {
            image.resize(len.min(start + PIECE), 0);
            self.channel.receive_bulk(&mut image[start..])?;
        }
        Ok(image)
    }
}
