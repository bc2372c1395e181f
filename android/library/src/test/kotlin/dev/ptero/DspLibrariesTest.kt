package dev.ptero

import org.junit.Assert.assertEquals
import org.junit.Assert.assertNull
import org.junit.Assert.assertTrue
import org.junit.Test
import java.io.File
import java.net.URLClassLoader
import java.util.zip.ZipEntry
import java.util.zip.ZipOutputStream

class DspLibrariesTest {
    /** A class loader finds an APK's assets as it finds any entry of a zip. */
    private fun app(release: String): PackagedSkels {
        val apk = File("$release.apk")
        val skels = listOf("libQnnHtpV73Skel.so", "libQnnHtpV75Skel.so")
        ZipOutputStream(apk.outputStream()).use { zip ->
            zip.putNextEntry(ZipEntry("assets/ptero/npu.properties"))
            zip.write("release=$release\n${skels.joinToString("") { "$it=0\n" }}".toByteArray())
            for (name in skels) {
                zip.putNextEntry(ZipEntry("assets/ptero/$name"))
                zip.write("$release $name".toByteArray())
            }
        }
        return checkNotNull(PackagedSkels.find(URLClassLoader(arrayOf(apk.toURI().toURL()), null)))
    }

    @Test
    fun theSkelIsCopiedOutOfTheAssetsAndAgainAfterALossOrAnUpdate() {
        val folder = File("no_backup/ptero-dsp")
        val skels = { release: String, generation: Int? ->
            app(release).extract(generation, folder)
            folder.listFiles { file -> file.extension == "so" }!!.map { it.readText() }.sorted()
        }
        assertEquals(listOf("2.51.0 libQnnHtpV75Skel.so"), skels("2.51.0", 75))
        folder.deleteRecursively()
        assertEquals(listOf("2.51.0 libQnnHtpV73Skel.so", "2.51.0 libQnnHtpV75Skel.so"), skels("2.51.0", null))
        assertEquals(listOf("2.52.0 libQnnHtpV75Skel.so"), skels("2.52.0", 75))
        assertNull(DspLibraries.packaged)
    }

    @Test
    fun bothVariablesNameTheFolderOfTheSkelFirst() {
        assertTrue(File(Native.call("library_path") as String).run { isFile && name == "libptero_jni.so" })
        val folder = File("libraries").absoluteFile.apply { mkdir() }
        File(folder, "libQnnHtpV75Skel.so").createNewFile()
        DspLibraries.prepare(File("m.pte"), folder.path)
        assertEquals(List(2) { "$folder;/given" }, DspLibraries.variables)
    }
}
