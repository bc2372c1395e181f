package dev.ptero

/** A file of a catalog. The native library has checked each field. */
internal class CatalogFile(
    json: Json,
) {
    val name: String = json.text("name")
    val bytes: Long = (json["bytes"] as Number).toLong()
    val sha256: String = json.text("sha256")
    val isTwin: Boolean = json.list("chips").isEmpty()
}

/** What a catalog has for one phone. */
internal class Catalog(
    val text: String,
    chip: Chip?,
    options: LoadOptions,
) {
    private val json =
        Native.call(
            "choose",
            "catalog" to text,
            "chip" to chip?.name,
            "qnn_sdk" to options.values["qnn_sdk"],
            "packaged" to DspLibraries.packaged?.release,
        ) as Json

    val npu: CatalogFile? = (json["npu"] as Json?)?.let(::CatalogFile)
    val twin: CatalogFile? = (json["twin"] as Json?)?.let(::CatalogFile)

    /** Why [npu] is null. */
    val whyNoNpu: String? = json["no_npu"] as String?

    /** Changes with ptero, Qualcomm's libraries, the chip and the kernel, with which the DSP's firmware is updated. */
    val runtime: String = "${json.text("runtime")} $chip ${System.getProperty("os.version")}"

    val files: List<CatalogFile> = listOfNotNull(npu, twin)
}
