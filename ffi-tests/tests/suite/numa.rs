//! Host ranks on several NUMA nodes and sockets. Each rank sees a made-up sysfs of its own.

use std::fs;
use std::ptr::{null, null_mut};

use oxccl_ffi_tests::*;

use crate::properties::seeded;

/// No machine has it, so the kernel places nothing there.
const ABSENT_NODE: usize = 1000;

fn job(ranks: usize) -> Job {
    Job::new(Executor::Host, ranks).in_containers(Containers { mount: true, ..Default::default() })
}

/// Joins with all of this process's cores on one node and one package.
fn join_on(worker: &Worker, node: usize, package: usize) -> Rank {
    let (kind, root) = (c"tmpfs".as_ptr(), c"/sys/devices/system".as_ptr());
    // SAFETY: the strings are C strings, and the mount is seen only in this rank's namespace.
    assert_eq!(unsafe { libc::mount(kind, root, kind, 0, null()) }, 0);
    let write = |folder: String, file: &str, text: String| {
        let folder = format!("/sys/devices/system/{folder}");
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder + "/" + file, text)).unwrap();
    };
    write("node".into(), "online", format!("0,1,{ABSENT_NODE}"));
    write(format!("node/node{node}"), "cpulist", "0-1023".into());
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let cores = status.split("Cpus_allowed_list:").nth(1).unwrap().trim_start();
    let first = cores.split(|c: char| !c.is_ascii_digit()).next().unwrap();
    write(format!("cpu/cpu{first}/topology"), "core_siblings_list", "0-1023".into());
    write(format!("cpu/cpu{first}/topology"), "physical_package_id", package.to_string());
    Rank::join(worker)
}

fn prefers_a_node(address: usize) -> bool {
    const OF_ADDRESS: usize = 2;
    let mut mode = -1;
    // SAFETY: the call writes one integer.
    let result = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &mut mode, 0usize, 0usize, address, OF_ADDRESS)
    };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    mode == libc::MPOL_PREFERRED
}

/// Every message is filled with a mark of its reader's node, and is then looked for in the links.
#[test]
fn a_message_lies_on_its_readers_node_however_buffers_change_hands() {
    const NODES: [usize; 4] = [0, 0, ABSENT_NODE, ABSENT_NODE];
    const BYTES: usize = 128 << 10;
    let mark = |node| if node == 0 { b'0' } else { b'x' };
    job(4).launch(|worker| {
        let rank = join_on(worker, NODES[worker.index], 0);
        let (input, mut output) =
            (NODES.map(|it| vec![mark(it); BYTES]).concat(), vec![0; 4 * BYTES]);
        let (from, to) = (input.as_ptr().cast_mut().cast(), output.as_mut_ptr().cast());
        for _ in 0..40 {
            ok!(ncclAlltoAll(from, to, BYTES, Type::U8 as i32, rank.comm, null_mut()));
        }
        assert!(output.iter().all(|&byte| byte == mark(NODES[worker.index])));
        worker.barrier();

        let (maps, mut found) = (fs::read_to_string("/proc/self/maps").unwrap(), [0; 2]);
        for line in maps.lines().filter(|line| line.contains("memfd:oxccl ")) {
            let mut bounds =
                line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16).unwrap());
            let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
            for page in (start..end).step_by(64 << 10) {
                // SAFETY: it is mapped, and no rank is in a call. A reader may clear a line's first byte.
                let byte = unsafe { ((page + 1) as *const u8).read_volatile() };
                if let Some(kind) = [b'0', b'x'].iter().position(|&mark| mark == byte) {
                    assert_eq!(prefers_a_node(page), kind == 0, "{:#x} in {line}", page - start);
                    found[kind] += 1;
                }
            }
        }
        assert!(found.iter().all(|&pages| pages > 0), "{found:?}");
        worker.barrier();
        rank.destroy();
    });
}

#[test]
fn ranks_on_two_sockets_agree_on_a_hierarchy() {
    job(5).launch(|worker| {
        let rank = join_on(worker, [0, 1, 0, 1, ABSENT_NODE][worker.index], worker.index % 2);
        let large =
            Case { count: 200_000, data_type: Type::Bf16, ..Case::new(Collective::AllReduce) };
        Case { placement: Placement::InPlace, ..large }.run(&rank);
        assert_eq!(rank.last_algorithm(), "builtin:hierarchical");
        let mut rng = seeded(61);
        (0..100).for_each(|_| Case::random(&mut rng, rank.ranks, 1 << 20).run(&rank));
        rank.destroy();
    });
}
