//! The input as each file that goes into an image.

#![no_main]

use igvm_build::{Fingerprint, Inputs};
use vmpl_fuzz::small_inputs;

libfuzzer_sys::fuzz_target!(init: vmpl_fuzz::sow("elf", seeds()), |file: &[u8]| {
    let good = small_inputs();
    build(&Inputs { monitor: file, ..good });
    build(&Inputs { proxy: file, ..good });
    build(&Inputs { kernel: file, ..good });
});

fn seeds() -> Vec<Vec<u8>> {
    let good = small_inputs();
    igvm_build::build(&good).expect("the seeds make an image");
    [good.monitor, good.proxy, good.kernel]
        .map(Vec::from)
        .into()
}

fn build(inputs: &Inputs) {
    if let Ok(image) = igvm_build::build(inputs) {
        let contents = igvm_build::inspect(&image).expect("what was built is an image");
        assert_eq!(contents.kernel, Fingerprint::of(inputs.kernel));
    }
}
