//! The device path, on the emulator behind a stand-in for the calls that only a device has.

use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::Duration;

use ptero_exir::{Builder, Constant, Element, Encoding, Tensor, TensorType, emit, partition};
use ptero_runtime::{Backend, EventKind, Hints, LoadOptions, Method, Profiler, Program};

use super::shared_memory::SharedMemory;
use crate::api::stand_in::{self, Event, PHONE, TIMER_VOTES, VOTER};
use crate::export::{Compiled, Compiler, Options, link};
use crate::{Performance, QnnBackend, Soc, recovery};

const METHODS: [&str; 2] = ["prefill", "decode"];
const LEN: usize = 64;
const SPILL_FILL_BYTES: u64 = 5 << 20;

static THREE_SHARDS: LazyLock<Vec<u8>> = LazyLock::new(|| compile("SM8650", LEN, &["a", "b"]));
static ONE_SHARD: LazyLock<Vec<u8>> = LazyLock::new(|| compile("SM8650", LEN, &[]));

/// Two methods that add `3 * (index % 7)` to each of `len` codes, in three steps.
fn compile(soc: &str, len: usize, cuts: &[&str]) -> Vec<u8> {
    let element = Element::U8(Encoding {
        scale: 1.0,
        zero_point: 0,
    });
    let steps = (0..len).map(|index| (index % 7) as f32).collect();
    let steps = Constant::new(Tensor::from_real(TensorType::new(element, [len]), steps).unwrap());
    let graphs = METHODS.map(|method| {
        let mut builder = Builder::new(method);
        let x = builder.input("x", element, &[len]).unwrap();
        let steps = builder.constant("steps", steps.clone()).unwrap();
        let y = ["a", "b", "c"]
            .iter()
            .fold(x, |x, name| builder.add(name, x, steps).unwrap());
        builder.finish(&[y]).unwrap()
    });
    let options = Options {
        share_weights: false,
        ..Options::new(Soc::named(soc).unwrap())
    };
    let compiler = Compiler::new(stand_in::sdk(), options).unwrap();
    let (partitioned, work) = (
        partition(&graphs, &[&compiler], cuts).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let shards = partitioned
        .shards()
        .iter()
        .enumerate()
        .map(|(index, shard)| Compiled {
            // Such small graphs spill nothing.
            spill_fill_bytes: if index == 1 { SPILL_FILL_BYTES } else { 4096 },
            ..compiler.compile(&shard.graphs, work.path()).unwrap()
        });
    let linked = link(&shards.collect::<Vec<_>>()).unwrap();
    emit(&partitioned, linked).unwrap().to_vec().unwrap()
}

struct Phone {
    backend: QnnBackend,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Phone {
    fn new(soc: &str, backend: QnnBackend, faults: &[&'static str]) -> Self {
        PHONE.take();
        PHONE.with_borrow_mut(|phone| phone.faults = faults.into());
        let warnings = Arc::<Mutex<Vec<_>>>::default();
        let heard = warnings.clone();
        let mut backend =
            backend.with_warnings(move |warning| heard.lock().unwrap().push(warning.into()));
        // No test is to see the timer unless it asks for it.
        backend.loader.idle_time = Duration::from_secs(3600);
        let library = stand_in::library(Soc::named(soc).unwrap());
        backend.loader.state.lock().unwrap().library = Some((library, stand_in::sdk().clone()));
        let memory = SharedMemory::new(Ok(stand_in::allocator()), backend.loader.warn.clone());
        backend.shared.get_or_init(|| Some(Arc::new(memory)));
        Self { backend, warnings }
    }

    fn healthy() -> Self {
        Self::new("SM8650", QnnBackend::new(), &[])
    }

    fn try_load(&self, file: &[u8]) -> Result<[Method; 2], ptero_runtime::Error> {
        let program = Program::from_bytes(file).unwrap();
        let load = |name| Method::load(&program, name, &[&self.backend]);
        Ok([load(METHODS[0])?, load(METHODS[1])?])
    }

    fn load(&self, file: &[u8]) -> [Method; 2] {
        self.try_load(file).unwrap()
    }

    fn only_warning(&self) -> String {
        let [warning] = <[String; 1]>::try_from(self.warnings.lock().unwrap().clone()).unwrap();
        warning
    }
}

/// The events since the last look, of the kinds that match.
macro_rules! events {
    ($kinds:pat) => {{
        let mut events = PHONE.with_borrow_mut(|phone| std::mem::take(&mut phone.events));
        events.retain(|event| matches!(event, $kinds));
        events
    }};
}

fn run(method: &mut Method, input: &mut [u8], output: &mut [u8]) {
    input.fill(100);
    output.fill(0);
    method
        .execute([&*input], [&mut *output], &Hints::default())
        .unwrap();
    let expected = (0..output.len()).map(|index| 100 + 3 * (index % 7) as u8);
    assert!(output.iter().copied().eq(expected), "{output:?}");
}

/// A DCVS v3 option: the voter, then pairs of "is given" and a value, then the bus and the core.
fn clocks(scaling: u32, mode: u32, wake: u32, corner: u32) -> Event {
    let pinned = [1, corner, corner, corner];
    let head = [1, VOTER, 1, scaling, mode, 1, wake, 0, 0];
    Event::Vote(vec![[&head[..], &pinned, &pinned].concat()])
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn burst_is_voted_once_and_withdrawn_with_the_last_method() {
    let phone = Phone::healthy();
    let [prefill, decode] = phone.load(&THREE_SHARDS);
    let latency_and_polling = Event::Vote(vec![vec![2, 100], vec![3, 9999]]);
    assert_eq!(
        events!(Event::Vote(_)),
        [clocks(0, 0x10, 40, 0xa0), latency_and_polling]
    );
    drop(prefill);
    assert_eq!(events!(Event::Vote(_) | Event::DestroyVoter), []);
    drop(decode);
    assert_eq!(
        events!(Event::Vote(_) | Event::DestroyVoter | Event::FreeDevice),
        [
            clocks(1, 0x4, 2000, 0x30),
            Event::DestroyVoter,
            Event::FreeDevice
        ]
    );
    assert!(phone.warnings.lock().unwrap().is_empty());
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn idle_clocks_are_released_and_raised_before_the_next_call() {
    let (sender, timer_votes) = mpsc::channel();
    *TIMER_VOTES.lock().unwrap() = Some(sender);
    let mut phone = Phone::healthy();
    phone.backend.loader.idle_time = Duration::from_millis(1);
    let [mut method, _] = phone.load(&ONE_SHARD);
    let burst = clocks(0, 0x10, 40, 0xa0);
    for _ in 0..3 {
        // Each raise is answered by one release.
        let votes = events!(Event::Vote(_));
        for _ in votes.iter().filter(|vote| **vote == burst) {
            let released = timer_votes.recv_timeout(Duration::from_secs(60));
            assert_eq!(released, Ok(clocks(1, 0x4, 2000, 0x30)));
        }
        run(&mut method, &mut [0; LEN], &mut [0; LEN]);
        let seen = PHONE.with_borrow(|phone| phone.events.clone());
        assert_eq!([&seen[0], &seen[2]], [&burst, &Event::Execute(0)]);
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn calls_in_a_row_cast_no_vote() {
    let [mut method, _] = Phone::healthy().load(&THREE_SHARDS);
    events!(_);
    run(&mut method, &mut [0; LEN], &mut [0; LEN]);
    assert_eq!(events!(Event::Vote(_)), []);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_restart_of_the_dsp_is_survived_however_long_it_takes() {
    let (sender, outages) = mpsc::channel();
    recovery::observe(move |is_lost| sender.send(is_lost).unwrap());
    let outages = || Vec::from_iter(outages.try_iter());
    let phone = Phone::healthy();
    let [mut prefill, mut decode] = phone.load(&THREE_SHARDS);
    let [mut input, mut output] = [LEN; 2].map(|len| phone.backend.allocate(len).unwrap());
    run(&mut decode, &mut input, &mut output);
    events!(_);

    PHONE.with_borrow_mut(stand_in::Phone::restart_dsp);
    run(&mut decode, &mut input, &mut output);
    run(&mut prefill, &mut input, &mut output);
    assert_eq!(outages(), [true, false]);
    assert!(phone.only_warning().contains("the DSP restarted"));
    // All is freed before anything is loaded, and the buffers are shared again.
    let seen = events!(Event::FreeDevice | Event::Load(..) | Event::Execute(_));
    let leader = Event::Load(4, Some((0, SPILL_FILL_BYTES)));
    assert_eq!(seen[..3], [Event::FreeDevice, leader, Event::Execute(2)]);
    let loads = seen.iter().filter(|it| matches!(it, Event::Load(..)));
    assert_eq!(loads.count(), 3);

    PHONE.with_borrow_mut(stand_in::Phone::restart_dsp);
    PHONE.with_borrow_mut(|phone| phone.faults = vec!["device_create"]);
    let failed = decode.execute([&*input], [&mut *output], &Hints::default());
    let message = failed.unwrap_err().to_string();
    assert!(message.contains("not back yet"), "{message}");
    recovery::retry();
    assert_eq!(outages(), [true]);
    PHONE.with_borrow_mut(|phone| phone.faults.clear());
    recovery::retry();
    assert_eq!(outages(), [false]);
    run(&mut prefill, &mut input, &mut output);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn inputs_and_outputs_are_estimated_only_on_one_core() {
    for (cores, is_estimated) in [(1, true), (4, false)] {
        let phone = Phone::healthy();
        PHONE.with_borrow_mut(|phone| phone.cores = cores);
        phone.load(&ONE_SHARD);
        assert_eq!(PHONE.take().estimates, [is_estimated]);
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn other_clocks_can_be_chosen_and_v68_never_polls() {
    let votes = |soc, file: &[u8], mode: &str| {
        let backend = QnnBackend::new().with_performance(mode.parse::<Performance>().unwrap());
        let _methods = Phone::new(soc, backend, &[]).load(file);
        events!(Event::Vote(_))
    };
    let latency = Event::Vote(vec![vec![2, 100]]);
    assert_eq!(votes("SM8650", &ONE_SHARD, "system"), []);
    let ddr_mode = Event::Vote(vec![vec![7, 1]]);
    assert_eq!(votes("SM8850", &ONE_SHARD, "burst")[2], ddr_mode);
    assert!(!votes("SM8850", &ONE_SHARD, "high").contains(&ddr_mode));
    assert_eq!(
        votes("SM8650", &ONE_SHARD, "power_saver"),
        [clocks(0, 0x10, 1000, 0x40), latency.clone()]
    );
    assert_eq!(
        votes("SA8295", &compile("SA8295", LEN, &[]), "2"),
        [clocks(0, 0x10, 40, 0xa0), latency]
    );
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_shard_that_gives_only_logits_runs_only_if_some_are_wanted() {
    let [mut method, _] = Phone::healthy().load(&THREE_SHARDS);
    for (wanted, is_written) in [(0..0, false), (0..1, true)] {
        let (hints, mut output) = (Hints::default().with_wanted_rows(wanted), [0; LEN]);
        (method.execute([&[100; LEN][..]], [&mut output[..]], &hints)).unwrap();
        assert_eq!(output[0] == 100, is_written);
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_refused_vote_is_a_warning() {
    let phone = Phone::new("SM8650", QnnBackend::new(), &["create_voter"]);
    run(&mut phone.load(&ONE_SHARD)[0], &mut [0; LEN], &mut [0; LEN]);
    assert!(phone.only_warning().contains("the system's clocks"));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn shards_are_loaded_once_and_share_the_largest_spill_fill_buffer() {
    let mut methods = Phone::healthy().load(&THREE_SHARDS);
    let joins = |context, leader| Event::Load(context, Some((leader, SPILL_FILL_BYTES)));
    assert_eq!(
        events!(Event::Load(..)),
        [joins(1, 0), joins(2, 1), joins(3, 1)]
    );
    run(&mut methods[1], &mut [0; LEN], &mut [0; LEN]);
    drop(methods);
    let freed = events!(Event::FreeContext(_) | Event::FreeDevice);
    assert_eq!(freed[2..], [Event::FreeContext(1), Event::FreeDevice]);

    Phone::healthy().load(&ONE_SHARD);
    assert_eq!(events!(Event::Load(..)), [Event::Load(1, None)]);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn one_context_at_a_time_frees_each_before_the_next() {
    let phone = Phone::new(
        "SM8650",
        QnnBackend::new().with_one_context_at_a_time(true),
        &[],
    );
    let [mut method, _] = phone.load(&THREE_SHARDS);
    run(&mut method, &mut [0; LEN], &mut [0; LEN]);
    let events = events!(Event::Load(..) | Event::FreeContext(_));
    assert!(events.len() >= 6);
    for pair in events.chunks(2) {
        assert!(
            matches!(pair, [Event::Load(loaded, _), Event::FreeContext(freed)] if loaded == freed)
        );
    }
    assert_eq!(method.output_quantization(0).unwrap().scale, 1.0);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn shared_buffers_are_registered_once_for_all_calls_and_methods() {
    let phone = Phone::healthy();
    let mut methods = phone.load(&ONE_SHARD);
    let mut buffer = phone.backend.allocate(4096).unwrap();
    assert!(buffer.iter().all(|byte| *byte == 0));
    events!(_);
    let (input, output) = buffer.split_at_mut(1024);
    for method in [0, 1, 0] {
        run(&mut methods[method], &mut input[..LEN], &mut output[..LEN]);
    }
    let at = |offset| Event::Register {
        fd: 0,
        offset,
        size: 4096,
    };
    let shared = || Event::Execute(2);
    assert_eq!(events!(_), [at(0), at(1024), shared(), shared(), shared()]);

    // The NPU may use the memory until it is deregistered, which the next call does.
    drop(buffer);
    assert_eq!(events!(_), []);
    run(&mut methods[0], &mut [0; LEN], &mut [0; LEN]);
    assert_eq!(
        events!(_),
        [
            Event::Deregister,
            Event::Deregister,
            Event::FreeBuffer(0),
            Event::Execute(0)
        ]
    );
    assert!(phone.warnings.lock().unwrap().is_empty());
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn values_between_shards_are_shared_too() {
    let [mut method, _] = Phone::healthy().load(&THREE_SHARDS);
    run(&mut method, &mut [0; LEN], &mut [0; LEN]);
    assert_eq!(events!(Event::Execute(_)), [1, 2, 1].map(Event::Execute));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn plain_memory_takes_over_with_one_warning() {
    for (fault, cause) in [("alloc", "could not allocate"), ("memory_register", "8003")] {
        let phone = Phone::new("SM8650", QnnBackend::new(), &[fault]);
        let [mut input, mut output] = [LEN; 2].map(|len| phone.backend.allocate(len).unwrap());
        for method in &mut phone.load(&ONE_SHARD) {
            run(method, &mut input, &mut output);
        }
        assert_eq!(events!(Event::Execute(_)), [0, 0].map(Event::Execute));
        let warning = phone.only_warning();
        assert!(
            warning.contains("plain memory") && warning.contains(cause),
            "{warning}"
        );
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_chip_that_the_library_reports_decides_what_loads() {
    let phone = Phone::new("SM8550", QnnBackend::new(), &[]);
    let error = phone.try_load(&ONE_SHARD).err().unwrap().to_string();
    assert!(
        error.contains("compiled for SM8650 and does not run on this SM8550"),
        "{error}"
    );
    assert_eq!(events!(Event::Load(..)), []);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn an_npu_that_does_not_open_points_to_the_twin() {
    let phone = Phone::new("SM8650", QnnBackend::new(), &["device_create"]);
    let error = phone.try_load(&ONE_SHARD).err().unwrap().to_string();
    for part in ["has no DSP", ".cpu.pte", "14001", "QnnDevice_create"] {
        assert!(error.contains(part), "{error}");
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn operators_get_their_share_of_the_call() {
    let (program, profiler) = (Program::from_bytes(&*ONE_SHARD).unwrap(), Profiler::new());
    let options = LoadOptions::default().with_profiler(profiler.clone());
    let backend = Phone::healthy().backend;
    let mut method = Method::load_with(&program, "decode", &[&backend], &options).unwrap();
    run(&mut method, &mut [0; LEN], &mut [0; LEN]);
    let mut events = profiler.take_events();
    events.retain(|event| event.kind == EventKind::Operator);
    let [first, second] = &events[..] else {
        panic!("{events:?}")
    };
    assert_eq!([&first.name, &second.name], ["first", "second"]);
    assert!((second.duration.div_duration_f64(first.duration) - 3.0).abs() < 0.01);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_loaded_context_leaves_no_pages_of_its_file_in_memory() {
    const LEN: usize = 1 << 20;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, compile("SM8650", LEN, &[])).unwrap();
    let resident_bytes = || {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, mapping) = maps.split_once(file.path().to_str().unwrap()).unwrap();
        let (_, size) = mapping.split_once("\nRss:").unwrap();
        size.split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
            * 1024
    };
    let program = Program::open(&file).unwrap();
    let mut method = Method::load(&program, "decode", &[&Phone::healthy().backend]).unwrap();
    run(&mut method, &mut vec![0; LEN], &mut vec![0; LEN]);
    let (resident, total) = (resident_bytes(), program.file_len());
    assert!(resident < total / 4, "{resident} of {total} bytes");
}
