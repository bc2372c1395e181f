# libptero_jni.so exports its one function under this class's and this method's name.
-keep class dev.ptero.Native {
    native <methods>;
}

# These constants are matched with the native library's names.
-keepclassmembers enum dev.ptero.* {
    <fields>;
    public static **[] values();
    public static ** valueOf(java.lang.String);
}
