"""Put the headers of ONNX Runtime, Highway and nanoflann under PREFIX/include, from conda-forge.

No wheel of theirs holds headers. Nothing is linked, so linux-64's serve every platform.
Usage: python fetch_headers.py PREFIX
"""

import asyncio
import sys

import rattler

SHA256_BY_PACKAGE = {
    "onnxruntime-cpp ==1.24.2 hc421db2_0_cpu": (
        "b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c"
    ),
    "libhwy ==1.4.0 h57c4cff_2": "06ab9eb5db305b29f0f671dced4a43eca4b0c1990351bad963d25341057f74d4",
    "nanoflann ==1.6.1 hff21bea_0": (
        "0141796f802039a40d3e2bce0d1183040f8cd2c53453455cb1401df1eb01d478"
    ),
}


async def fetch(prefix: str) -> None:
    found = await rattler.Gateway().query(
        ["conda-forge"], ["linux-64"], list(SHA256_BY_PACKAGE), recursive=False
    )
    records = {record.sha256.hex(): record for group in found for record in group if record.sha256}
    for package, digest in SHA256_BY_PACKAGE.items():
        if digest not in records:
            sys.exit(f"conda-forge has no {package} with SHA-256 {digest}")
    wanted = [records[digest] for digest in SHA256_BY_PACKAGE.values()]
    await rattler.install(wanted, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(sys.argv[1]))
