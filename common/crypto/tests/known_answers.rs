use vmpl_crypto::{Cipher, derive_key, sha256};

fn bytes<T: TryFrom<Vec<u8>>>(text: &str) -> T {
    hex::decode(text).unwrap().try_into().ok().unwrap()
}

#[test]
fn sha256_matches_fips_180() {
    assert_eq!(
        hex::encode(sha256(b"abc")),
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    );
    assert_eq!(
        hex::encode(sha256(&vec![b'a'; 1_000_000])),
        "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"
    );
}

#[test]
fn a_derived_key_matches_rfc_5869() {
    let (salt, purpose) = (Vec::from_iter(0..=0xc), Vec::from_iter(0xf0..=0xf9));
    assert_eq!(
        hex::encode(derive_key(&[0xb; 22], &salt, &purpose)),
        "3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf"
    );
}

#[test]
fn the_cipher_matches_case_16_of_the_gcm_specification() {
    let cipher = Cipher::new(&bytes(&"feffe9928665731c6d6a8f9467308308".repeat(2)));
    let nonce = bytes("cafebabefacedbaddecaf888");
    let associated: Vec<u8> = bytes("feedfacedeadbeeffeedfacedeadbeefabaddad2");
    let plain: Vec<u8> = bytes(
        "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
         1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39",
    );
    let sealed: Vec<u8> = bytes(
        "522dc1f099567d07f47f37a32a84427d643a8cdcbfe5c0c97598a2bd2555d1aa\
         8cb08e48590dbb3da7b08b1056828838c5f61e6393ba7a0abcc9f662",
    );
    let mut data = plain.clone();
    let tag = cipher.seal(&nonce, &associated, &mut data);
    assert_eq!(hex::encode(tag), "76fc6ece0f4e1768cddf8853bb2d551b");
    assert_eq!(data, sealed);

    assert!(!cipher.open(&nonce, &associated, &mut data, &[0; 16]));
    assert!(!cipher.open(&nonce, &[], &mut data, &tag));
    assert!(!cipher.open(&[0; 12], &associated, &mut data, &tag));
    assert!(!cipher.open(&nonce, &associated, &mut data[1..], &tag));
    assert_eq!(data, sealed);
    assert!(cipher.open(&nonce, &associated, &mut data, &tag));
    assert_eq!(data, plain);
}
